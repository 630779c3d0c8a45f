"""How the tensors in a file differ from those that a module needs."""

import dataclasses
import difflib
import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from brojax.checkpoint._tensors import is_float

_MOST_HINTS = 20


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """Each name is that in the file. It is false if there is nothing to list.

    Attributes:
        missing: what the module needs and the file lacks.
        surplus: what the file holds and the module has no place for.
        misshapen: what has another shape, or holds integers for floats or the reverse.
    """

    missing: tuple[str, ...]
    surplus: tuple[str, ...]
    misshapen: tuple[str, ...]
    _faults: tuple[str, ...] = dataclasses.field(repr=False)  # Of each that is misshapen.

    def __bool__(self) -> bool:
        return bool(self.missing or self.surplus or self.misshapen)

    def __str__(self) -> str:
        return "\n".join(self._lines(None)) or "every tensor fits"

    def _lines(self, most: int | None) -> Iterator[str]:
        kinds = {
            "missing": self._hinted(most),
            "surplus": self.surplus[:most],
            "misshapen": self._misfits("the file", most),
        }
        for kind, lines in kinds.items():
            yield from (f"{kind}: {line}" for line in lines)
            if more := len(getattr(self, kind)) - len(lines):
                yield f"{kind}: {more} more"

    def _hinted(self, most: int | None) -> list[str]:
        def hinted(i: int, name: str) -> str:
            near = nearest(name, self.surplus) if i < _MOST_HINTS else []
            return f"{name} (nearest in the file: {near[0]})" if near else name

        return [hinted(i, name) for i, name in enumerate(self.missing[:most])]

    def _misfits(self, where: object, most: int | None) -> list[str]:
        pairs = zip(self.misshapen[:most], self._faults, strict=False)
        return [f"{name} in {where} {fault}" for name, fault in pairs]


def compare(found: Mapping[str, Any], expected: Mapping[str, Any]) -> Mismatch:
    faults = {name: _fault(found[name], expected[name]) for name in found.keys() & expected.keys()}
    misshapen = tuple(sorted(name for name, fault in faults.items() if fault))
    return Mismatch(
        tuple(sorted(expected.keys() - found.keys())),
        tuple(sorted(found.keys() - expected.keys())),
        misshapen,
        tuple(faults[name] for name in misshapen),
    )


def require_same_tensors(
    where: object, found: Mapping[str, Any], expected: Mapping[str, Any]
) -> None:
    """Raise, in one line, unless the names, shapes and kinds of number agree."""
    mismatch, problems = compare(found, expected), []
    if missing := mismatch.missing:
        problems.append(f"{where} lacks {listed(mismatch._hinted(3), missing)}")
    if surplus := mismatch.surplus:
        holds = f"holds {listed(surplus[:3], surplus)}, for which the model has no place"
        problems.append(f"it {holds}" if missing else f"{where} {holds}")
    if mismatch:
        raise ValueError("; ".join(problems + mismatch._misfits(where, 1)))


def listed(shown: Sequence[str], names: Sequence[str]) -> str:
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def nearest(name: str, names: Collection[str]) -> list[str]:
    """Up to three of `names` that look like `name`, the closest first."""
    parts = set(name.split("."))
    # difflib would take minutes over the names of a large model's experts.
    likely = heapq.nlargest(300, names, key=lambda other: len(parts & {*other.split(".")}))
    return difflib.get_close_matches(name, likely, cutoff=0.5)


def _fault(tensor: Any, wanted: Any) -> str:
    if is_float(tensor.dtype) != is_float(wanted.dtype):
        hint = "; is it quantised?" if is_float(wanted.dtype) else ""
        return f"is {tensor.dtype}, not {wanted.dtype}{hint}"
    if tensor.shape != wanted.shape:
        return f"has shape {list(tensor.shape)}, and the model needs {list(wanted.shape)}"
    return ""
