"""The registers and the control flow of 128 threads, whose four warps run in step.

A register is an array [blocks, threads]. An axis along which it does not vary may have length 1.
"""

import functools
import re

import ml_dtypes
import numpy as np

from tests.emulator.faults import Hazard, supported

THREAD = np.arange(128)
WARP, LANE = np.divmod(THREAD, 32)
_FOR_ALL = "ldmatrix", "mma.sync", "cp.async.wait_group"

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}
TYPES |= {f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32)}
TYPES |= {
    f"{letter}{bits}": np.dtype(f"{kind}{bits}")
    for letter, kind in {"b": "uint", "u": "uint", "s": "int"}.items()
    for bits in (8, 16, 32, 64)
}


class DivergedError(Exception):
    """Blocks in lockstep differ where they must not. The instruction has had no effect yet."""

    def __init__(self, values):
        self.parts = np.unique(values, axis=0, return_inverse=True)[1].ravel()


def in_every_block(x):
    """One block's row of x, which all must share: it steers them, or addresses shared memory."""
    if len(x) > 1 and (x != x[0]).any():
        raise DivergedError(x)
    return x[0]


def for_each_thread(x):
    return x if x.shape[-1] == 128 else x.repeat(128, -1)


class Warpgroup:
    def __init__(self, blocks, index, registers):
        self.blocks, self.bit, self.registers = blocks, np.uint8(1 << index), registers
        self.counter = 0  # The next instruction, or None at the end.
        self.active = None  # The threads that are there, or None for all.
        self.parked = {}  # Where the others are.
        self.mask = None  # The active threads that pass the present instruction's guard.
        self.awaited = None  # A barrier, and the parity of the phase that has to end.
        self.interval = next(blocks.intervals)
        # What is in flight, in groups that have been committed, and then the open one.
        self.wgmmas, self.stores, self.loads = [[]], [[]], [[]]
        self.sums = {}  # The matrices that wgmmas are adding to, by their registers.
        self.locked = set()  # Those registers, and the ones that they read.

    def can_run(self):
        if self.awaited and self.awaited[0].parity != self.awaited[1]:
            self.awaited = None
        return self.counter is not None and not self.awaited

    def run(self, program):
        """Until an instruction returns True, which lets other warpgroups go first."""
        while True:
            if self.parked:
                self._reconverge(program)
            at = self.counter
            text, guard, handler, operands = program[at]
            try:
                self.counter = at + 1
                if self._enable(guard) and handler(self, *operands):
                    return
            except DivergedError:
                self.counter = at
                raise
            except Exception as error:
                error.add_note(f"at instruction {at}: {text[:200]}")
                raise

    def _enable(self, guard):
        self.mask = self.active
        if guard is None:
            return True
        passes = for_each_thread(in_every_block(self.read(guard, "pred")))
        passes = passes if self.active is None else passes & self.active
        self.mask = None if passes.all() else passes
        return passes.any()

    def _reconverge(self, program):
        """The threads that are furthest behind run first, and so catch up.

        The compiler may put a rare branch last, so the others also wait where all are needed.
        """
        self.parked[self.counter] = self.active | self.parked.get(self.counter, False)
        self.counter = min(self.parked, key=lambda at: (program[at].text.startswith(_FOR_ALL), at))
        self.active = self.parked.pop(self.counter)
        self.active = None if self.active.all() else self.active

    def resume_parked(self):
        self.counter = min(self.parked)
        self.active = self.parked.pop(self.counter)

    def jump(self, target):
        if self.mask is not None:
            staying = ~self.mask if self.active is None else self.active & ~self.mask
            if staying.any():
                self.parked[self.counter] = staying | self.parked.get(self.counter, False)
                self.active = self.mask
        self.counter = target

    @property
    def threads(self):
        return THREAD if self.mask is None else THREAD[self.mask]

    def read(self, operand, type):
        x, dtype = self.registers.get(operand), TYPES[type]
        if x is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], type)
            Hazard.EARLY_REGISTER.check(operand in self.locked)
            return _constant(operand, dtype)
        return x if x.dtype == dtype else _reinterpreted(x, dtype)

    def read_all(self, operands, type):
        """[blocks, threads, operands]."""
        return np.stack(np.broadcast_arrays(*(self.read(x, type) for x in operands)), -1)

    def write(self, register, x):
        Hazard.EARLY_REGISTER.check(register in self.locked)
        if self.mask is not None and register in self.registers:
            x = np.where(self.mask, x, _reinterpreted(self.registers[register], x.dtype))
        self.registers[register] = x

    def write_all(self, registers, x):
        for register, values in zip(registers, np.moveaxis(x, -1, 0).copy(), strict=True):
            self.write(register, values)

    def address(self, operand):
        """[blocks, enabled threads]. An address in 32 bits wraps round in them."""
        base = self.registers[operand.base]
        address = self.read(operand.base, "s64") + operand.offset
        address = address % 2**32 if base.itemsize == 4 else address
        return for_each_thread(address)[:, self.threads]

    def uniform(self, operand, type):
        """The one value that an operand has in all enabled threads of all blocks."""
        values = in_every_block(for_each_thread(self.read(operand, type))[:, self.threads])
        supported((values == values[0]).all(), "this operand to differ between threads")
        return values[0].item()


def _reinterpreted(x, dtype):
    if x.itemsize != dtype.itemsize:  # A load or a cvt may use a register wider than its type.
        x = x if x.dtype.kind in "iu" else x.view(f"u{x.itemsize}")
        x = x.astype(f"u{dtype.itemsize}")
    return x.view(dtype)


@functools.cache
def _constant(text, dtype):
    if text[0] == "%":  # A register that was never written: all ones, or NaN.
        supported(re.fullmatch(r"%(p|rs|r|rd|f)\d+", text), f"the register {text}")
        text = "-1"
    bits = int(text[2:], 16) if text[:2] in ("0f", "0F") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([[bits != 0]])
    return np.array([[bits % 256**dtype.itemsize]], f"u{dtype.itemsize}").view(dtype)
