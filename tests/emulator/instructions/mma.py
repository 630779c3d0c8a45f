"""What cards have since Ampere: a warp's matmul from registers, and each thread's own copies."""

import numpy as np

from tests.emulator.faults import Hazard, supported
from tests.emulator.memory import SHARED_WINDOW
from tests.emulator.ptx import instruction
from tests.emulator.warpgroup import TYPES, WARP, for_each_thread, in_every_block


def _fragments(count, shape, place):
    """Flat indices, from a warp's [lanes, values] to its matrix and back.

    `place(i, group, within)` is the manual's row and column of value i, for lane 4·group + within.
    """
    lane, i = np.ogrid[:32, :count]
    places = np.ravel_multi_index(np.broadcast_arrays(*place(i, lane // 4, lane % 4)), shape)
    return np.argsort(places.ravel()).reshape(shape), places


_A, _ = _fragments(
    8, (16, 16), lambda i, g, t: (g + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4))
)
_B, _ = _fragments(4, (16, 8), lambda i, g, t: (2 * t + i % 2 + 8 * (i // 2), g))
_, _SUMS = _fragments(4, (16, 8), lambda i, g, t: (g + 8 * (i // 2), 2 * t + i % 2))


def _matrices(group, registers, type, entries):
    """[blocks, warps, rows, columns]."""
    words = group.read_all(registers, "b32")
    words = words if words.shape[1] == 128 else words.repeat(128, 1)
    values = words.view(TYPES[type]).astype(np.float32)
    return values.reshape(len(values), 4, -1).take(entries, axis=2)


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.<type:f16|bf16>.(?P=type).f32")
def multiply(group, to, a, b, sums, *, type):
    supported(group.mask is None, "an mma by part of a warpgroup")
    product = _matrices(group, a, type, _A) @ _matrices(group, b, type, _B)
    values = product.reshape(len(product), 4, -1).take(_SUMS, axis=2).reshape(len(product), 128, 4)
    group.write_all(to, values + group.read_all(sums, "f32"))


@instruction("cp.async.cg.shared.global")
def start_load(group, to, source, size, ignored):
    """A thread that ignores its source copies zeros, and its address may then be anywhere."""
    supported(size == "16" and not ignored[0].isdigit(), "a cp.async of another size")
    memory, threads = group.blocks.kernel.memory, group.threads
    starts = in_every_block(group.address(to)) % SHARED_WINDOW
    ignored = for_each_thread(group.read(ignored, "pred"))[:, threads]
    addresses = np.where(ignored, memory.starts[0], group.address(source))
    Hazard.MISALIGNED.check((addresses | starts) % 16)
    found = memory.locate(addresses, np.where(ignored, 0, 16))
    words = np.where(ignored[..., None], 0, memory.words.take(found[..., None] + np.arange(8)))
    where, warp = starts[:, None] // 2 + np.arange(8), WARP[threads, None]
    group.blocks.shared.start_own_load(where, group, warp)
    group.loads[-1].append((where, words, warp))


@instruction("cp.async.commit_group")
def commit_loads(group):
    supported(group.mask is None, "groups of copies for part of a warpgroup")
    group.loads.append([])


@instruction("cp.async.wait_group")
def wait_for_loads(group, allowed):
    """A load lands only now, as a store by its own warp. Others still need a barrier."""
    supported(group.mask is None, "groups of copies for part of a warpgroup")
    while len(group.loads) > int(allowed) + 1:
        for where, words, warp in group.loads.pop(0):
            group.blocks.shared.finish_own_load(where, words, group, warp)
