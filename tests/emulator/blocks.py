"""Runs a kernel's grid.

Blocks run in lockstep for as long as they take the same branches, which is what makes NumPy fast
enough. Where they differ, each part carries on alone.
"""

import copy
import dataclasses
import functools
import math
import re

import numpy as np

from tests.emulator import instructions  # noqa: F401  They register themselves.
from tests.emulator.faults import Hazard
from tests.emulator.host import Launch, read_launch
from tests.emulator.memory import SHARED_START, GlobalMemory, SharedMemory
from tests.emulator.ptx import Instruction, parse
from tests.emulator.warpgroup import LANE, THREAD, DivergedError, Warpgroup

_MOST_IN_LOCKSTEP = 160
_parse = functools.lru_cache(maxsize=16)(parse)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What all blocks share."""

    program: list[Instruction]
    launch: Launch
    memory: GlobalMemory
    symbols: dict[str, int]


def execute(listing, inputs, outputs, overwritten=()):
    """Run the PTX and host code in `listing` on arrays, and return arrays shaped like `outputs`.

    The inputs whose indices are in `overwritten` are further outputs.
    """
    memory = GlobalMemory(inputs, outputs, overwritten)
    results = [*range(len(inputs), len(inputs) + len(outputs)), *overwritten]
    launch = read_launch(listing, memory.starts[[*range(len(inputs)), *results]].tolist())
    names = re.findall(r"^\s+\.param .* (\w+)", listing, re.MULTILINE)
    symbols = dict(zip(names, launch.parameters, strict=True))
    symbols |= dict.fromkeys(re.findall(r"__dynamic_shmem__\w*", listing), SHARED_START)
    kernel = Kernel(_parse(listing), launch, memory, symbols)

    count = math.prod(launch.grid)
    shares = np.array_split(np.arange(count), min(count, max(2, -(-count // _MOST_IN_LOCKSTEP))))
    for number, share in enumerate(shares):
        unfinished = [Blocks(kernel, share, reverse=number % 2)]
        while unfinished:
            with np.errstate(all="ignore"):
                unfinished += unfinished.pop().run()
    return [memory.buffer(i, [*inputs, *outputs][i]).copy() for i in results]


class Blocks:
    """Blocks in lockstep. The first warpgroup that can run does, as far ahead as it can."""

    def __init__(self, kernel, numbers, reverse):
        self.kernel, self.numbers = kernel, numbers
        self.shared = SharedMemory(len(numbers), kernel.launch.shared_bytes)
        self.barriers = {}
        self.intervals = iter(range(2**31))  # Numbers the stretches between a warpgroup's barriers.
        indices = range(kernel.launch.threads // 128)
        self.groups = [Warpgroup(self, i, self._registers(i)) for i in indices]
        if reverse:
            self.groups.reverse()

    def _registers(self, index):
        launch = self.kernel.launch
        special = {"%tid.x": 128 * index + THREAD, "%tid.y": 0, "%tid.z": 0, "%laneid": LANE}
        special["%ntid.x"] = launch.threads
        places = np.unravel_index(self.numbers, launch.grid, order="F")
        for axis, place, size in zip("xyz", places, launch.grid, strict=True):
            special |= {f"%ctaid.{axis}": place[:, None], f"%nctaid.{axis}": size}
        registers = {name: np.array(x, np.uint32, ndmin=2) for name, x in special.items()}
        return registers | {name: np.uint64([[x]]) for name, x in self.kernel.symbols.items()}

    def run(self):
        """Run to the end, or else return the parts into which the blocks fall."""
        try:
            while any(group.counter is not None for group in self.groups):
                if group := next((group for group in self.groups if group.can_run()), None):
                    group.run(self.kernel.program)
                else:
                    self._land_a_load()
        except DivergedError as error:
            return [self._part(error.parts == part) for part in np.unique(error.parts)]
        finally:
            self.groups.clear()  # They refer back to this, and so would keep its large arrays.
        Hazard.EARLY_EXIT.check(self.shared.awaiting_load | (self.shared.async_readers > 0))
        return []

    def _land_a_load(self):
        awaited = [group.awaited[0] for group in self.groups if group.awaited]
        Hazard.DEADLOCK.check(not any(barrier.loads for barrier in awaited))
        barrier = next(barrier for barrier in awaited if barrier.loads)
        where, values = barrier.loads.pop()
        self.shared.finish_load(where, values)
        barrier.arrive(0, -2 * len(where))

    def _part(self, chosen):
        arrays = [self.numbers, self.shared.words]
        arrays += [values for barrier in self.barriers.values() for _, values in barrier.loads]
        for group in self.groups:
            arrays += [*group.registers.values(), *group.sums.values()]
            arrays += [words for loads in group.loads for _, words, _ in loads]
        # deepcopy takes these as the copies that it has already made.
        copies = {id(x): x[chosen] if len(x) > 1 else x for x in arrays}
        return copy.deepcopy(self, copies | {id(self.kernel): self.kernel})
