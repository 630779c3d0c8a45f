"""The workers copy tiles into rings of buffers themselves, some steps ahead of their use.

A warpgroup for that alone would need as many registers as a worker: before Hopper, none can be
handed over.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas._launch import worker_among
from brojax.pallas._layouts import Ref, Source, unhoisted
from brojax.pallas.mma._copies import close_group, start_loads, synchronise, wait_for_loads


class Ring(NamedTuple):
    """Buffers of shape [slots, ...]. Step n uses slot n % slots."""

    buffers: dict[str, Ref]
    advance: Callable[[jax.Array], None] | None = None

    @classmethod
    def scratch(cls, readers: int, **buffers: Any) -> "Ring":
        return cls(buffers)

    def fill(self, step: Any, source: Source, warpgroups: int = 1) -> None:
        """Start loads, which belong to the next group."""
        start_loads(((source(name), tile) for name, tile in self.tiles(step).items()), warpgroups)

    def wait(self, step: jax.Array) -> dict[str, Ref]:
        if self.advance:
            self.advance(step)
        return self.tiles(step)

    def tiles(self, step: Any) -> dict[str, Ref]:
        slot = unhoisted(lax.rem(jnp.uint32(step), jnp.uint32(self.slots)))
        return {name: buffer.at[slot] for name, buffer in self.buffers.items()}

    def release(self, step: jax.Array, *, after_loads: bool = False) -> None:
        """The next step's barrier does that."""

    def release_before(self, step: jax.Array, *, after_loads: bool = False) -> None:
        """This step's barrier has done that."""

    @property
    def slots(self) -> int:
        return next(iter(self.buffers.values())).shape[0]


def stream(
    workers: int,
    rings: Sequence[Ring],
    steps: jax.Array,
    sources: Callable[[jax.Array], Source],
    compute: Callable[..., None],
) -> None:
    """The rings move as one, so that a step takes one barrier, in the first ring's `wait`."""
    whole = Ring({name: buffer for ring in rings for name, buffer in ring.buffers.items()})
    ahead = whole.slots - 1

    def fill(step: Any) -> None:
        pl.when(step < steps)(lambda: whole.fill(step, sources(jnp.int32(step)), workers))
        close_group()

    def advance(step: jax.Array) -> None:
        if ahead:
            wait_for_loads(None, None, ahead - 1, workers)
            fill(step + ahead)  # Into the last step's slot, which all have left at that barrier.
        else:
            synchronise(workers)
            fill(step)
            wait_for_loads(None, None, 0, workers)

    if ahead:
        pl.loop(0, ahead)(fill)
    compute(worker_among(workers), rings[0]._replace(advance=advance), *rings[1:])
