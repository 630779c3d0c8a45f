"""The three ways to run a kernel: interpreted, emulated and on a card. And lowering it for CUDA.

A test that is decorated with some of the ways gets each as its argument `way`.
"""

import contextlib
import dataclasses
import io
import logging
import re
from collections.abc import Callable

import jax
import pytest

from brojax.pallas._stand_in import interpreted_kernel, stand_in
from tests import cards, jax_internals
from tests.emulator.stand_in import emulated_kernel, launches


class RaceError(AssertionError):
    """The race detector found two unordered accesses."""


@contextlib.contextmanager
def _interpreter():
    """Interpret the kernels that run in this block, and raise `RaceError` if any has a race."""
    # JAX 0.11 only reports a race, and its flag tells of the last kernel alone.
    report = io.StringIO()
    handler = logging.StreamHandler(report)
    logging.root.addHandler(handler)
    try:
        with (
            stand_in(interpreted_kernel),
            jax_internals.interpreter_in_lockstep(),
            jax_internals.quick_io_callbacks(),
            contextlib.redirect_stdout(report),
        ):
            yield
            jax.effects_barrier()
    except Exception as error:
        jax_internals.reset_interpreter()
        if "RACE DETECTED" not in str(error):
            raise
        report.write(str(error))
    finally:
        logging.root.removeHandler(handler)
    if race := re.search("RACE DETECTED.{,2000}", report.getvalue(), re.DOTALL):
        raise RaceError(race[0])


@contextlib.contextmanager
def _emulator():
    launches.clear()
    with stand_in(emulated_kernel), cards.with_its_kernels():
        yield
    assert launches, "no kernel was emulated"


@dataclasses.dataclass(frozen=True)
class Way:
    name: str
    marker: str
    active: Callable  # `with way.active():` runs the block's kernels in this way.

    def __call__(self, function, *operands):
        """The result of `function` under jit."""
        with self.active():
            return jax.block_until_ready(jax.jit(function)(*operands))

    def parameter(self):
        return pytest.param(self, marks=getattr(pytest.mark, self.marker), id=self.name)


interpret = Way("interpreted", "kernel", _interpreter)
emulate = Way("emulated", "emulate", _emulator)
on_a_card = Way("card", "card", contextlib.nullcontext)


def ways(*chosen):
    return pytest.mark.parametrize("way", [way.parameter() for way in chosen])


# The interpreter adds a check for races between warpgroups, so it gets the cases that reach new
# paths through a kernel. Other values, wrappers and transformations need only the compiled ways.
every_way, compiled_ways = ways(interpret, emulate, on_a_card), ways(emulate, on_a_card)


def sampling(cases, *chosen):
    """The cases as parameters, of which the chosen have the marker `sample`."""
    assert set(chosen) <= set(cases)
    return [pytest.param(x, marks=[pytest.mark.sample] * (x in chosen)) for x in cases]


def lower(function, *operands, mesh=None):
    """Lower an H100's program, or that of a `cards.mesh_of_cards`, and name the kernels in it."""
    with (
        jax.sharding.use_abstract_mesh(cards.mesh_of_cards() if mesh is None else mesh),
        jax_internals.lowered_kernels() as kernels,
    ):
        jax.jit(lambda *x: function(*x)).trace(*operands).lower(lowering_platforms=("cuda",))
    return [name for name, *_ in kernels]
