"""Loads and stores by threads."""

import numpy as np

from tests.emulator.faults import Hazard, supported
from tests.emulator.memory import GLOBAL_START, SHARED_WINDOW, write_once
from tests.emulator.ptx import instruction
from tests.emulator.warpgroup import LANE, TYPES, WARP, for_each_thread, in_every_block

ACCESS = "<space:.shared|.global|>(?:.nc)?(?:.v[24])?.<type:[bsu](?:16|32|64)|f32>"
MATRICES = "sync.aligned.m8n8.x[124]<transposed:.trans|>.shared.b16"


@instruction("ld.param(?:::entry)?.<type:[bu]64>")
def load_parameter(group, to, address, *, type):
    supported(address.offset == 0, "a field of a parameter")
    group.write(to, group.read(address.base, type))


def _locate(group, address, registers, space, type):
    """The words [threads, n] of shared memory, or [blocks, threads, n] of global memory."""
    addresses, size = group.address(address), len(registers) * TYPES[type].itemsize
    Hazard.MISALIGNED.check(addresses % size)
    is_shared = space == ".shared" or (not space and addresses.max() < GLOBAL_START)
    if is_shared:
        starts = in_every_block(addresses) % SHARED_WINDOW // 2
    else:
        starts = group.blocks.kernel.memory.locate(addresses, size)
    return starts[..., None] + np.arange(size // 2), is_shared


@instruction(f"ld{ACCESS}")
def load(group, to, address, *, space, type):
    to, blocks, threads = to if isinstance(to, tuple) else (to,), group.blocks, group.threads
    where, is_shared = _locate(group, address, to, space, type)
    if is_shared:
        words = blocks.shared.load(where, group, WARP[threads, None])
    else:
        words = blocks.kernel.memory.words.take(where)
    values = np.zeros((len(words), 128, len(to)), TYPES[type])
    values[:, threads] = words.view(TYPES[type])
    group.write_all(to, values)


@instruction("ld(?:.global)?(?:.nc)?(?:.v[24])?.<type:[bsu]8>")
def load_bytes(group, to, address, *, type):
    """No register is so narrow, so each byte is extended to fill one."""
    to, memory = to if isinstance(to, tuple) else (to,), group.blocks.kernel.memory
    addresses = group.address(address)
    Hazard.MISALIGNED.check(addresses % len(to))
    where = 2 * memory.locate(addresses, len(to)) + addresses % 2
    register = type[0] + ("16" if to[0].startswith("%rs") else "32")
    values = np.zeros((len(addresses), 128, len(to)), TYPES[register])
    values[:, group.threads] = memory.words.view(TYPES[type])[where[..., None] + np.arange(len(to))]
    group.write_all(to, values)


@instruction(f"st{ACCESS}")
def store(group, address, source, *, space, type):
    source = source if isinstance(source, tuple) else (source,)
    blocks, threads = group.blocks, group.threads
    where, is_shared = _locate(group, address, source, space, type)
    words = _words(group, source, type)[:, threads]
    if is_shared:
        blocks.shared.store(where, words, group, WARP[threads, None])
    else:
        memory, numbers = blocks.kernel.memory, blocks.numbers[:, None, None]
        where = np.broadcast_to(where, (len(numbers), *where.shape[1:]))
        write_once(memory.words, memory.writers, where, words, numbers)


def _words(group, registers, type):
    words = group.read_all(registers, type).view(np.uint16)
    return for_each_thread(words.swapaxes(1, 2)).swapaxes(1, 2)


def _locate_matrices(group, address, count, transposed):
    """[threads, 2 · count] words. Lanes 8i to 8i + 7 point at the rows of a warp's matrix i."""
    supported(group.mask is None, "matrices for part of a warpgroup")
    addresses = in_every_block(group.address(address)) % SHARED_WINDOW
    matrix, half = np.divmod(np.arange(2 * count), 2)
    row, column = LANE[:, None] // 4, 2 * (LANE[:, None] % 4) + half
    row, column = (column, row) if transposed else (row, column)
    starts = addresses[32 * WARP[:, None] + 8 * matrix + row]
    Hazard.MISALIGNED.check(starts % 16)
    return starts // 2 + column


@instruction(f"ldmatrix.{MATRICES}")
def load_matrices(group, to, address, *, transposed):
    where = _locate_matrices(group, address, len(to), transposed)
    group.write_all(to, group.blocks.shared.load(where, group, WARP[:, None]).view(np.uint32))


@instruction(f"stmatrix.{MATRICES}")
def store_matrices(group, address, source, *, transposed):
    where = _locate_matrices(group, address, len(source), transposed)
    group.blocks.shared.store(where, _words(group, source, "b32"), group, WARP[:, None])
