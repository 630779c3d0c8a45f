"""Instructions from registers to registers. Approximate functions are computed exactly."""

import numpy as np

from tests.emulator.faults import supported
from tests.emulator.memory import SHARED_WINDOW
from tests.emulator.ptx import instruction
from tests.emulator.warpgroup import LANE, TYPES, WARP, for_each_thread

INTEGER, FLOAT, BITS = "[su](?:16|32|64)", "f32|f16|bf16", "b(?:16|32|64)"
ANY = f"{INTEGER}|{FLOAT}|{BITS}|pred"


def _divide(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _multiply_add(a, b, c):
    wide = a.dtype if a.dtype.kind in "iu" else np.float64  # The product is not rounded.
    return (np.multiply(a, b, dtype=wide) + c.astype(wide)).astype(a.dtype)


FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod,
    "mad": _multiply_add, "fma": _multiply_add, "neg": np.negative, "abs": np.abs,
    "min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip
ORDERS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


@instruction(
    f"<name:add|sub|div|rem|neg|abs|min|max>.<type:{INTEGER}>",
    f"<name:mul|mad>.lo.<type:{INTEGER}>",
    f"<name:and|or|xor|not>.<type:{BITS}|pred>",
    f"<name:add|sub|mul|fma|neg|abs|(?:min|max)(?:.NaN)?>(?:.rn)?.<type:{FLOAT}>",
    "<name:div|rcp|rsqrt|ex2|lg2|tanh>.(?:rn|full|approx)<flush:.ftz|>.<type:f32>",
)
def elementwise(group, to, *operands, name, type, flush=""):
    values = [group.read(x, type) for x in operands]
    if flush:
        group.write(to, _flushed(FUNCTIONS[name](*map(_flushed, values))))
    else:
        group.write(to, FUNCTIONS[name](*values))


def _flushed(x):
    return x * (abs(x) >= 2.0**-126)


@instruction("<name:add|sub|mul|fma|neg>(?:.rn)?.<type:f16|bf16|f32>x2")
def on_pairs(group, to, *operands, name, type):
    both = f"b{16 * TYPES[type].itemsize}"
    pairs = [group.read(x, both)[..., None].view(TYPES[type]) for x in operands]
    group.write(to, FUNCTIONS[name](*pairs).view(TYPES[both])[..., 0])


@instruction("<name:add|sub|fma>(?:.rn)?.f32.<type:f16|bf16>")
def mixed(group, to, *operands, name, type):
    """Only the last operand is a float32."""
    narrow = (group.read(x, type).astype(np.float32) for x in operands[:-1])
    group.write(to, FUNCTIONS[name](*narrow, group.read(operands[-1], "f32")))


@instruction("(?:mul|mad).wide.<sign:s|u><bits:16|32>")
def multiply_wide(group, to, a, b, addend="0", *, sign, bits):
    wide = f"{sign}{2 * int(bits)}"
    a, b = (group.read(x, sign + bits).astype(TYPES[wide]) for x in (a, b))
    group.write(to, a * b + group.read(addend, wide))


@instruction(f"mul.hi.<type:{INTEGER}>")
def multiply_high(group, to, a, b, *, type):
    a, b = (group.read(x, type).astype(object) for x in (a, b))
    group.write(to, (a * b >> int(type[1:])).astype(TYPES[type]))


@instruction(f"sh<side:l|r>.<type:{INTEGER}|{BITS}>")
def shift(group, to, x, amount, *, side, type):
    x = group.read(x, type)
    amount = np.minimum(group.read(amount, "u32"), 8 * x.itemsize).astype(x.dtype)
    group.write(to, x << amount if side == "l" else x >> amount)


@instruction("shf.<side:l|r>.wrap.b32")
def funnel_shift(group, to, low, high, amount, *, side):
    both = group.read_all((low, high), "b32").view(np.uint64)[..., 0]
    amount = (group.read(amount, "u32") & 31).astype(np.uint64)
    group.write(to, (both << amount >> 32 if side == "l" else both >> amount).astype(np.uint32))


@instruction("bfe.<type:[su](?:32|64)>")
def extract_bits(group, to, x, start, length, *, type):
    bits, start, length = int(type[1:]), int(start), int(length)
    group.write(to, group.read(x, type) << bits - start - length >> bits - length)


@instruction("prmt.b32")
def permute_bytes(group, to, low, high, selector):
    choices = group.read_all((low, high), "b32").view(np.uint8)
    nibbles = group.read(selector, "u32")[..., None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(choices, nibbles & 7, axis=-1)
    chosen = np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen)  # Or its sign, spread.
    group.write(to, chosen.view(np.uint32)[..., 0])


@instruction(
    f"setp.<order:eq|ne|lt|le|gt|ge|nan|num><unordered:u?>(?:.<join:and|or|xor>)?.<type:{ANY}>"
)
def compare(group, to, a, b, other=None, *, order, unordered, join, type):
    a, b = group.read(a, type), group.read(b, type)
    is_nan = (a != a) | (b != b)
    if order in ORDERS:
        holds = np.where(is_nan, bool(unordered), ORDERS[order](a, b))
    else:
        holds = is_nan if order == "nan" else ~is_nan
    group.write(to, FUNCTIONS[join](holds, group.read(other, "pred")) if join else holds)


@instruction(f"selp.<type:{ANY}>")
def select(group, to, a, b, condition, *, type):
    group.write(
        to, np.where(group.read(condition, "pred"), group.read(a, type), group.read(b, type))
    )


@instruction(f"mov.<type:{ANY}>")
def move(group, to, source, *, type):
    """It also packs several registers into one, and unpacks them."""
    if isinstance(to, tuple):
        part = TYPES[f"b{int(type[1:]) // len(to)}"]
        group.write_all(to, group.read(source, type)[..., None].view(part))
    elif isinstance(source, tuple):
        parts = group.read_all(source, f"b{int(type[1:]) // len(source)}")
        group.write(to, parts.view(TYPES[type])[..., 0])
    else:
        group.write(to, group.read(source, type))


@instruction(
    f"cvt.<result:{INTEGER}>.<type:{INTEGER}|[su]8>",
    "cvt.<result:f32>.<type:f16|bf16>",
    f"cvt.rn.<result:{FLOAT}>.<type:{FLOAT}|{INTEGER}>",
)
def convert(group, to, x, *, result, type):
    group.write(to, group.read(x, type).astype(TYPES[result]))


@instruction(f"cvt.<result:[su]8>.<type:{INTEGER}>")
def narrow(group, to, x, *, result, type):
    """No register is so narrow, so the byte is extended again to fill it."""
    register = result[0] + ("16" if to.startswith("%rs") else "32")
    group.write(to, group.read(x, type).astype(TYPES[result]).astype(TYPES[register]))


@instruction("cvt.rn.<result:f16|bf16>x2.f32")
def convert_pair(group, to, high, low, *, result):
    pair = group.read_all((low, high), "f32").astype(TYPES[result])
    group.write(to, pair.view(np.uint32)[..., 0])


@instruction("cvta<back:.to|>.<space:global|param|shared>.u64")
def convert_address(group, to, x, *, back, space):
    window = SHARED_WINDOW if space == "shared" else 0
    group.write(to, group.read(x, "s64") + (-window if back else window))


@instruction("shfl.sync.<mode:bfly|idx>.b32")
def shuffle(group, to, x, lane, clamp, members, *, mode):
    supported((clamp, members) == ("31", "-1"), "shuffles within part of a warp")
    lane = group.read(lane, "s32") & 31
    source = 32 * WARP + (LANE ^ lane if mode == "bfly" else lane)
    x = for_each_thread(group.read(x, "b32"))
    group.write(to, x.take(source[0], 1) if len(source) == 1 else np.take_along_axis(x, source, 1))


@instruction("vote.sync.any.pred")
def vote(group, to, holds, members):
    supported(group.mask is None and members == "0xffffffff", "votes within part of a warp")
    by_warp = for_each_thread(group.read(holds, "pred")).reshape(-1, 4, 32)
    group.write(to, by_warp.any(2).repeat(32, 1))


@instruction("elect.sync")
def elect(group, to, members):
    supported(members in ("-1", "0xffffffff"), "elections within part of a warp")
    group.write(to[1], LANE[None] == 0)
