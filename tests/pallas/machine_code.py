"""Reads the SASS that the compiler prints under MOSAIC_GPU_DUMP_SASS."""

import collections
import re

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(@!?U?P\w+ )?([\w.]+)(.*);", re.MULTILINE)


def by_kernel(listing):
    found = re.findall(r"\n\.text\.(\w+)_[0-9a-f]{32}\w+:(.*?)\sNOP;\n\.L", listing, re.DOTALL)
    return dict(found)


def one_round(code):
    """The opcodes of the shortest way round the `mma` loop that does all its products and loads.

    So in attention it is the step of a block that needs no mask.
    """
    labels, steps = {}, []
    for label, guard, opcode, operands in _LINE.findall(code):
        if label:
            labels[label] = len(steps)
        else:
            target = re.search(r"\.L_x_\d+", operands) if opcode.startswith("BRA") else None
            steps.append((opcode.partition(".")[0], target and target[0], guard or "P" in operands))
    first, last = next(
        (labels[target], at)
        for at, (_, target, _) in enumerate(steps)
        if target and any(opcode == "HMMA" for opcode, *_ in steps[labels[target] : at])
    )
    onward = {last: collections.Counter(["BRA"])}
    for at in reversed(range(first, last)):
        opcode, target, is_optional = steps[at]
        following = [labels[target], *[at + 1] * bool(is_optional)] if target else [at + 1]
        if ways := [onward[each] for each in following if each in onward]:
            best = min(ways, key=lambda way: (-way["HMMA"] - way["LDGSTS"], way.total()))
            onward[at] = best + collections.Counter([opcode])
    return onward[first]


def others_for_each_mma(code):
    opcodes = one_round(code)
    return opcodes.total() / opcodes["HMMA"] - 1
