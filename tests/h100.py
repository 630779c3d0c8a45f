"""Compiles kernels for an H100 that is not there, and reads what the compiler made of them."""

import contextlib
import dataclasses
import os
import re
import tempfile
from unittest import mock

import jax
import numpy as np

from brojax._catalogue import CATALOGUE, absent_devices
from tests import jax_internals
from tests.pallas.structure import Structure, structures


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What the compiler made of one kernel."""

    name: str
    registers: int  # For each thread at launch, before warpgroups trade them.
    spilled_bytes: int
    shared_bytes: int
    wgmmas: int
    serialised: list[str]  # ptxas's warnings that it made wgmmas wait for each other.
    structure: Structure

    @property
    def resident(self):
        """How many of its blocks fit on one multiprocessor. Each costs 1 KiB more than it asks."""
        by_registers = 65536 // (128 * self.structure.warpgroups * 8 * -(-self.registers // 8))
        return min(by_registers, 233472 // (self.shared_bytes + 1024))


@dataclasses.dataclass(frozen=True)
class Compiled:
    kernels: list[Kernel]
    hlo: str
    listing: str  # All that the compiler printed.

    @property
    def collectives(self):
        pattern = r" (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)[-\w]*\("
        return set(re.findall(pattern, self.hlo))


def h100_mesh(devices=1, axis_type=jax.sharding.AxisType.Auto, name="data"):
    """A mesh of cards that can be compiled for but run nothing."""
    cards = np.array(absent_devices(CATALOGUE["H100"], devices))
    return jax.sharding.Mesh(cards, (name,), axis_types=(axis_type,))


def compile_for_h100(function, *operands, mesh=None, spec=jax.P()):
    """Compile for sm_90a. `spec` is a pytree prefix that splits `operands` over `mesh`."""
    mesh = mesh or h100_mesh()
    operands = jax.tree.map(
        lambda x, spec: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec)
        ),
        operands,
        jax.tree.broadcast(spec, operands),
    )
    # Mosaic takes its architecture from the default device.
    with jax.default_device(mesh.devices.flat[0]):
        with jax_internals.lowered_kernels() as lowered:
            traced = jax.jit(lambda *x: function(*x), keep_unused=True).trace(*operands)
            program = traced.lower()
        with _compiler_output() as output:
            hlo = program.compile().as_text()
    found = structures(traced.jaxpr.jaxpr)
    kernels = [_read_report(output[0], *kernel, found.get(kernel[0])) for kernel in lowered]
    return Compiled(kernels, hlo, output[0])


def assert_sound(kernels, case=None, *, blocks=128, spilled_bytes=None):
    """What the compile gate asks of kernels on tiles. Prints a case's rows for the docs."""
    assert kernels
    for kernel in kernels:
        if case:
            print_row(kernel, case)
        assert kernel.wgmmas, kernel
        assert not kernel.structure.loops_without_wgmma, kernel
        assert not kernel.serialised, kernel
        # A kernel with no loop hides its loads behind the other blocks of its multiprocessor.
        assert all(kernel.structure.overlapped or [kernel.resident > 1]), kernel
        assert kernel.spilled_bytes <= (spilled_bytes or {}).get(kernel.name, 0), kernel
        assert kernel.structure.blocks >= blocks, kernel
        if kernel.structure.warpgroups == 3:
            # With fewer at launch, the workers would wait for ever for their extra registers.
            assert kernel.registers == 168, kernel


def print_row(kernel, case):
    name, kibibytes = kernel.name.rpartition("_")[2], -(-kernel.shared_bytes // 1024)
    usage = kernel.registers, kibibytes, kernel.spilled_bytes, kernel.structure.blocks
    print("\n", case, f"`{name}`", kernel.structure.warpgroups, *usage, sep=" | ", end=" |\n")


def _read_report(output, name, entry, shared_bytes, structure):
    ptx = re.search(rf"\.entry {entry}\(.*?^\$L__func_end", output, re.DOTALL | re.MULTILINE)
    usage = re.search(rf"for {entry}\s.*?(\d+) bytes spill stores.*?Used (\d+)", output, re.DOTALL)
    assert ptx, f"the compiler printed nothing for {name}"
    warnings = re.findall(rf"Potential Performance Loss.*'{entry}'.*", output)
    warnings += re.findall(r"'setmaxnreg' ignored.*", output)  # These name no kernel.
    wgmmas = ptx[0].count("wgmma.mma_async")
    return Kernel(name, int(usage[2]), int(usage[1]), shared_bytes, wgmmas, warnings, structure)


@contextlib.contextmanager
def _compiler_output():
    """Yield a list that ends up holding what C++ prints: PTX, ptxas's logs and host code."""
    output, dumps = [], {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "HOST_LLVM")}
    with tempfile.TemporaryFile("w+") as file:
        with (
            mock.patch.dict(os.environ, dumps),
            jax_internals.without_compilation_cache(),
            _redirected(1, file),
            _redirected(2, file),
        ):
            yield output
        file.seek(0)
        output.append(file.read())


@contextlib.contextmanager
def _redirected(descriptor, file):
    original = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
