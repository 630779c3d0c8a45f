"""Global and shared memory, as 16-bit words, with what it takes to tell a hazard.

Every word starts as 0xFFFF, which is NaN in each float type.
"""

import dataclasses

import numpy as np

from tests.emulator.faults import Hazard

UNSET = 0xFFFF
GLOBAL_START, SHARED_START = 1 << 40, 1024
SHARED_WINDOW = 1 << 36  # Where generic addresses see shared memory.
ALL_WARPS = 4
_NOBODY, _THE_HOST = -1, -2


class GlobalMemory:
    def __init__(self, inputs, outputs, overwritten=()):
        sizes = np.array([x.size * x.dtype.itemsize for x in (*inputs, *outputs)])
        rooms = sizes + -sizes % 256 + 4096  # The gap makes an overrun land in no buffer.
        self.starts = GLOBAL_START + np.cumsum(rooms) - rooms
        self.ends = self.starts + sizes
        self.words = np.full(rooms.sum() // 2, UNSET, np.uint16)
        self.writers = np.full(len(self.words), _NOBODY, np.int32)
        for index, x in enumerate(inputs):
            self.buffer(index, x)[...] = x
            if index not in overwritten:
                self.writers[(self.starts[index] - GLOBAL_START) // 2 :][: rooms[index] // 2] = (
                    _THE_HOST
                )

    def buffer(self, index, like):
        offset = self.starts[index] - GLOBAL_START
        return np.ndarray(like.shape, like.dtype, self.words, offset)

    def locate(self, addresses, size):
        """The first word at each address, where `size` bytes must lie in one buffer."""
        buffers = np.searchsorted(self.starts, addresses, "right") - 1
        Hazard.OUT_OF_BOUNDS.check((buffers < 0) | (addresses + size > self.ends[buffers]))
        return (addresses - GLOBAL_START) // 2

    def tensor(self, tensor_map):
        """The words and the writers of its array. A last axis holds each element's words."""
        size = tensor_map.element_bytes
        last = np.dot(np.subtract(tensor_map.shape, 1), tensor_map.strides)
        start = self.locate(tensor_map.address, size * (last + 1))
        shape = (*tensor_map.shape, size // 2)
        strides = np.array([*np.multiply(tensor_map.strides, size // 2), 1])
        return [
            np.lib.stride_tricks.as_strided(x[start:], shape, strides * x.itemsize)
            for x in (self.words, self.writers)
        ]


def write_once(words, writers, where, values, block):
    """Write global memory that no other block has written, or writes at the same time."""
    earlier = writers[where]
    Hazard.TWO_WRITERS.check((earlier != _NOBODY) & (earlier != block))
    words[where], writers[where] = values, block
    Hazard.TWO_WRITERS.check(writers[where] != block)


class _LastAccess:
    """Which warp last touched each word, and between which two of its warpgroup's barriers."""

    def __init__(self, size):
        self.interval, self.warp = np.full(size, _NOBODY, np.int32), np.zeros(size, np.int8)

    def races(self, where, interval, warp):
        return (self.interval[where] == interval) & (self.warp[where] != warp)

    def record(self, where, interval, warp):
        self.interval[where], self.warp[where] = interval, warp


class SharedMemory:
    """Of blocks in lockstep. Their words differ, but they touch them alike.

    Threads load and store through the generic proxy. TMA and wgmma use the asynchronous one.
    """

    def __init__(self, blocks, size):
        size = (SHARED_START + size + 1) // 2
        self.words = np.full((blocks, size), UNSET, np.uint16)
        self.awaiting_load = np.zeros(size, bool)
        self.async_readers = np.zeros(size, np.int16)
        # A bit for each warpgroup. A fence and then a barrier publish a store to wgmma and TMA.
        self.unfenced_loads, self.unfenced_stores, self.unpublished = np.zeros((3, size), np.uint8)
        self.last_read, self.last_write = _LastAccess(size), _LastAccess(size)
        # A bit for each warpgroup that has touched a word since the whole block's last barrier.
        # Nothing else orders warpgroups, until there is an mbarrier.
        self.readers, self.writers = np.zeros((2, size), np.uint8)
        self.has_mbarriers = False

    def load(self, where, group, warp):
        self._enter(where)
        Hazard.RACE_AFTER_WRITE.check(self.last_write.races(where, group.interval, warp))
        if not self.has_mbarriers:
            Hazard.RACE_AFTER_WRITE.check(self.writers[where] & ~group.bit)
            self.readers[where] |= group.bit
        several = self.last_read.races(where, group.interval, warp)
        self.last_read.record(where, group.interval, np.where(several, ALL_WARPS, warp))
        several |= self.last_read.warp[where] != warp  # Within this one instruction.
        self.last_read.warp[where[several]] = ALL_WARPS
        self.unfenced_loads[where] |= group.bit
        return self.words.take(where, axis=1)

    def store(self, where, values, group, warp):
        self._start_writing(where, group, warp)
        self.last_write.record(where, group.interval, warp)
        self.writers[where] |= group.bit
        self.unfenced_stores[where] |= group.bit
        self.unpublished[where] |= group.bit
        self.words[:, where] = values

    def start_own_load(self, where, group, warp):
        """By `cp.async`, which may write at any time until it is waited for."""
        self._start_writing(where, group, warp)
        self.awaiting_load[where] = True

    def finish_own_load(self, where, values, group, warp):
        self.awaiting_load[where] = False
        self.store(where, values, group, warp)

    def synchronise_block(self):
        self.readers[:] = self.writers[:] = 0

    def fence(self, group):
        self.unfenced_loads &= ~group.bit
        self.unfenced_stores &= ~group.bit

    def synchronise(self, group):
        self.unpublished &= ~group.bit | self.unfenced_stores

    def start_async_read(self, where):
        self._enter(where)
        Hazard.UNFENCED_STORE.check(self.unpublished[where])
        self.async_readers[where] += 1
        return self.words.take(where, axis=1)

    def finish_async_read(self, where, group, warp):
        """A warp waits only for what it started, so the others still need a barrier."""
        self.async_readers[where] -= 1
        self.last_read.record(where, group.interval, warp)

    def start_load(self, where, group, warp):
        self._enter(where)
        Hazard.EARLY_REUSE.check(self.async_readers[where])
        Hazard.RACE_AFTER_READ.check(self.last_read.races(where, group.interval, warp))
        Hazard.UNFENCED_STORE.check(self.unpublished[where])
        Hazard.UNFENCED_LOAD.check(self.unfenced_loads[where])
        self.awaiting_load[where] = True

    def finish_load(self, where, values):
        self.words[:, where], self.awaiting_load[where] = values, False
        self.last_read.interval[where] = self.last_write.interval[where] = _NOBODY

    def _start_writing(self, where, group, warp):
        self._enter(where)
        Hazard.EARLY_REUSE.check(self.async_readers[where])
        Hazard.RACE_AFTER_WRITE.check(self.last_write.races(where, group.interval, warp))
        Hazard.RACE_AFTER_READ.check(self.last_read.races(where, group.interval, warp))
        if not self.has_mbarriers:
            Hazard.RACE_AFTER_WRITE.check(self.writers[where] & ~group.bit)
            Hazard.RACE_AFTER_READ.check(self.readers[where] & ~group.bit)

    def _enter(self, where):
        outside = where.min() < SHARED_START // 2 or where.max() >= self.words.shape[1]
        Hazard.OUT_OF_BOUNDS.check(outside)
        Hazard.EARLY_USE.check(self.awaiting_load[where])


def swizzled(addresses, swizzle):
    """Where 16-byte pieces lie under a swizzle of 32, 64 or 128 bytes, or of none."""
    return addresses ^ (addresses >> 7 & max(swizzle // 16 - 1, 0)) << 4


@dataclasses.dataclass
class Barrier:
    """An mbarrier. Its phase ends when all threads have arrived, and all bytes that they expect."""

    count: int
    arrivals: int = 0
    expected_bytes: int = 0
    parity: int = 0
    # A load lands only when nothing else can happen, so that a missing wait always shows.
    loads: list = dataclasses.field(default_factory=list)

    def arrive(self, count, expected_bytes=0):
        self.arrivals += count
        self.expected_bytes += expected_bytes
        Hazard.BARRIER_OVERFLOW.check(self.arrivals > self.count)
        Hazard.BARRIER_OVERFLOW.check(abs(self.expected_bytes) >= 1 << 20)
        if self.arrivals == self.count and self.expected_bytes == 0:
            self.arrivals, self.parity = 0, 1 - self.parity
