"""One warpgroup copies tiles into rings of buffers while the others compute on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas._launch import index_along
from brojax.pallas._layouts import Ref, Source, unhoisted
from brojax.pallas._stand_in import is_interpreting


class Ring(NamedTuple):
    """Buffers of shape [slots, ...] that are filled together. Step n uses slot n % slots."""

    buffers: dict[str, Ref]
    filled: Ref
    released: Ref
    origin: jax.Array | None = None  # How many steps came before the one that is called 0.

    @classmethod
    def scratch(cls, readers: int, **buffers: Any) -> "Ring":
        (slots,) = {buffer.shape[0] for buffer in buffers.values()}
        filled = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=slots)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=readers, num_barriers=slots))

    def fill(self, step: jax.Array, source: Source) -> None:
        """Once every reader has released the slot, start copying `source(name)` to each buffer."""
        slot = self._slot(step)
        pl.when(self._nth(step) != slot)(lambda: plgpu.barrier_wait(self.released.at[slot]))
        for name, buffer in self.buffers.items():
            plgpu.copy_gmem_to_smem(source(name), buffer.at[slot], self.filled.at[slot])

    def wait(self, step: jax.Array) -> dict[str, Ref]:
        """This step's tiles, once they have arrived."""
        plgpu.barrier_wait(self.filled.at[self._slot(step)])
        return self.tiles(step)

    def tiles(self, step: jax.Array) -> dict[str, Ref]:
        """The tiles of a step that has been waited for."""
        slot = unhoisted(self._slot(step))
        return {name: buffer.at[slot] for name, buffer in self.buffers.items()}

    def release(self, step: jax.Array, *, after_loads: bool = False) -> None:
        """Each thread arrives for itself, so no warp gives away a tile that another still reads.

        Pass `after_loads` if anything but a wgmma has read the tiles: only a fence puts those
        reads before the next copy.
        """
        if after_loads:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.released.at[self._slot(step)])

    def release_before(self, step: jax.Array, *, after_loads: bool = False) -> None:
        """`release` the step before this one, if there is one."""
        pl.when(step > 0)(lambda: self.release(step - 1, after_loads=after_loads))

    def drain(self, steps: jax.Array) -> None:
        """Wait for the releases that no `fill` did. Only the interpreter needs them observed."""
        for slot in range(self.filled.shape[0] if is_interpreting() else 0):
            pl.when(slot < steps)(functools.partial(plgpu.barrier_wait, self.released.at[slot]))

    def _slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(self._nth(step), step.dtype.type(self.filled.shape[0]))

    def _nth(self, step: jax.Array) -> jax.Array:
        return step if self.origin is None else step + self.origin


def stream(
    workers: int,
    rings: Sequence[Ring],
    steps: jax.Array,
    sources: Callable[[jax.Array], Source],
    compute: Callable[..., None],
) -> None:
    def load() -> None:
        fill_all(rings, steps, sources)
        for ring in rings:
            ring.drain(steps)

    split_roles(workers, load, lambda worker: compute(worker, *rings))


def fill_all(
    rings: Sequence[Ring], steps: jax.Array, sources: Callable[[jax.Array], Source]
) -> None:
    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        source = sources(step)
        for ring in rings:
            ring.fill(step, source)


def split_roles(
    workers: int,
    load: Callable[[], None],
    compute: Callable[[jax.Array], None],
    *,
    loader_registers: int = 24,
) -> None:
    """Run `compute(worker)` on each of `workers` warpgroups, and `load()` on one more."""
    warpgroup = index_along("warpgroup")
    trade_registers = workers == 2  # Three warpgroups start with 168 a thread.

    @pl.when(warpgroup < workers)
    def _() -> None:
        if trade_registers:
            plgpu.set_max_registers((3 * 168 - loader_registers) // 2, action="increase")
        compute(warpgroup)

    @pl.when(warpgroup == workers)
    def _() -> None:
        if trade_registers:
            plgpu.set_max_registers(loader_registers, action="decrease")
        load()
