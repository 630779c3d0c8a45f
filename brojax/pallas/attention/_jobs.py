"""Deals out a kernel's jobs. In a job, each worker owns a tile of one head, and others stream past.

A block of the grid takes one job, unless rows are short and it has a warpgroup for loading. It then
takes job after job, so that the next one's tiles are on their way while it works.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas import _tiles
from brojax.pallas._cards import instructions
from brojax.pallas._launch import index_along, unravel, worker_among
from brojax.pallas._layouts import Source, unhoisted
from brojax.pallas._tile_table import Tile
from brojax.pallas._tiles import Ring, slots_that_fit
from brojax.pallas.attention._limits import SHORT_ROW
from brojax.pallas.attention._problem import Problem, Streams
from brojax.pallas.wgmma._pipeline import fill_all, split_roles

_L2_CACHE = 32 << 20  # The part of it that the streams can count on.
_FOR_RESULTS = 2048  # Bytes of shared memory that a kernel may ask for beside its rings.


class Job(NamedTuple):
    steps: jax.Array
    owned: Callable[[Any], Source]  # By worker.
    streamed: Callable[[jax.Array], Source]  # By step.
    # Takes a worker, a function that gives its tiles, and the two rings. It may leave the
    # copies of its results under way, once they have left shared memory.
    work: Callable[..., None]


class Jobs(NamedTuple):
    order: tuple[tuple[str, int], ...]  # The axes with their sizes. The last changes fastest.
    workers: int
    blocks: int

    @classmethod
    def plan(
        cls,
        problem: Problem,
        shape: tuple[int, int, int],
        workers: int,
        tile: Tile,
        owned: Sequence[str],
        streamed: Streams,
    ) -> tuple["Jobs", tuple[Ring, ...]]:
        """For so many rows, heads and tiles. Also the rings to ask `launch` for."""
        order = dict(zip(("batch", "head", "tile"), shape, strict=True))
        # With heads changing fastest, the long jobs of causal attention all start before the
        # short ones. That pays only while every head's two streams fit in the cache.
        stream = getattr(problem, streamed[0][0])
        if 2 * stream.nbytes // len(stream) <= _L2_CACHE:
            order["head"] = order.pop("head")

        room, ours = problem.card.shared_memory, problem.buffers(workers, tile.rows, *owned)
        first = problem.buffers(tile.slots, tile.size, *streamed[0])
        fitting = slots_that_fit(problem.buffers(1, tile.size, *streamed[1]), (ours, first), room)
        second = problem.buffers(max(min(fitting, tile.slots), 1), tile.size, *streamed[1])
        blocks = math.prod(shape)
        has_room = slots_that_fit(ours, (first, second), room - _FOR_RESULTS) > 1
        if problem.span <= SHORT_ROW and has_room and instructions().overlaps:
            blocks = min(blocks, max(problem.card.multiprocessors, 1))
        jobs = cls(tuple(order.items()), workers, blocks)
        ours = problem.buffers(workers * (1 + jobs.is_persistent), tile.rows, *owned)
        rings = _tiles.ring(workers, **first), _tiles.ring(workers, **second)
        return jobs, (_tiles.ring(1, **ours), *rings)

    @property
    def total(self) -> int:
        return math.prod(size for _, size in self.order)

    @property
    def is_persistent(self) -> bool:
        return self.blocks < self.total

    @property
    def grid(self) -> dict[str, Any]:
        """Options for `launch`."""
        return {"grid": {"block": self.blocks}, "warpgroups": _tiles.warpgroups(self.workers)}

    def run(
        self,
        rings: Sequence[Ring],
        job_at: Callable[..., Job],
        around_work: Callable[[jax.Array], Any] = contextlib.nullcontext,
    ) -> None:
        """Inside a kernel, do `job_at(batch=, head=, tile=)` for each of this block's jobs."""
        names, sizes = zip(*self.order, strict=True)

        def job(index: jax.Array) -> Job:
            return job_at(**dict(zip(names, unravel(index, sizes), strict=True)))

        if instructions().overlaps:
            self._run_with_a_loader(rings, job, around_work)
        else:
            self._run_alone(rings, job(index_along("block")))

    def _run_alone(self, rings: Sequence[Any], job: Job) -> None:
        (owned, *streamed), worker = rings, worker_among(self.workers)
        # The first step waits for these too.
        pl.when(job.steps > 0)(lambda: owned.fill(worker, job.owned(worker)))

        def compute(worker: jax.Array, *rings: Ring) -> None:
            job.work(worker, lambda: owned.tiles(worker), *rings)

        _tiles.stream(self.workers, streamed, job.steps, job.streamed, compute)

    def _run_with_a_loader(
        self, rings: Sequence[Any], job_at: Callable[..., Job], around_work: Callable[..., Any]
    ) -> None:
        owned, *streamed = rings

        def each_job(do: Callable[..., None]) -> tuple[jax.Array, jax.Array]:
            """Returns the numbers of jobs and of steps."""
            block = unhoisted(index_along("block"))

            def one(nth: jax.Array, origin: jax.Array) -> jax.Array:
                job = job_at(block + nth * self.blocks)
                do(job, nth * self.workers, [ring._replace(origin=origin) for ring in streamed])
                return origin + job.steps

            zero = block.dtype.type(0)
            if not self.is_persistent:
                return zero + 1, one(zero, zero)
            count = lax.div(self.total + self.blocks - 1 - block, zero + self.blocks)
            return count, lax.fori_loop(zero, count, one, zero)

        def fill(job: Job, slot: jax.Array, rings: Sequence[Any]) -> None:
            for worker in range(self.workers):
                owned.fill(slot + worker, job.owned(worker))
            fill_all(rings, job.steps, job.streamed)

        def load() -> None:
            count, steps = each_job(fill)
            owned.drain(count * self.workers)
            for ring in streamed:
                ring.drain(steps)

        def compute(worker: jax.Array) -> None:
            def work(job: Job, slot: jax.Array, rings: Sequence[Ring]) -> None:
                owned.wait(slot + worker)
                job.work(worker, lambda: owned.tiles(slot + worker), *rings)
                owned.release(slot + worker)

            with around_work(worker):
                each_job(work)
            _tiles.wait_for_stores()

        split_roles(self.workers, load, compute, loader_registers=40 if self.is_persistent else 24)
