"""The gradients of q and of the grid bias: workers own queries, and keys stream past them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas import _tiles
from brojax.pallas._launch import launch
from brojax.pallas._layouts import Ref
from brojax.pallas._tiles import Pending, Ring, span
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._jobs import Job, Jobs
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify

# Each gradient is dS times the tile that its operand was multiplied by.
_PARTNERS = {"q": "k", "grid_bias": "grid_cells"}


def query_gradients(problem: Problem) -> dict[str, jax.Array]:
    """Padded gradients, by their operands' names."""
    owned, streamed = ("q", "grid_bias", "g", "lse", "delta"), (("k", "grid_cells"), ("v",))
    tile, workers = problem.tiling("attention_dq", problem.query_workers, owned, streamed)
    schedule = Schedule.along_last_axis(classify(problem, workers * ROWS, tile.size))
    outputs = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype)
        for name in _PARTNERS
        if (x := getattr(problem, name)) is not None
    }
    shape = len(problem.q), problem.q.shape[2], schedule.count.shape[-1]
    jobs, rings = Jobs.plan(problem, shape, workers, tile, owned, streamed)
    return launch(
        functools.partial(_kernel, jobs=jobs, keys=tile.size),
        (problem, schedule),
        outputs,
        rings,
        name="attention_dq",
        cost=problem.cost(products=3),
        **jobs.grid,
    )


def _kernel(inputs: Any, outputs: Any, rings: Any, *, jobs: Jobs, keys: int) -> None:
    problem, schedule = inputs

    def job_at(batch: jax.Array, head: jax.Array, tile: jax.Array) -> Job:
        tile = schedule.count.shape[-1] - 1 - tile
        visits = schedule.read(batch, head, tile)

        def queries(worker: Any) -> pl.Slice:
            return span(tile * jobs.workers + worker, ROWS)

        def work(worker: jax.Array, owned: Callable[[], dict[str, Ref]], *rings: Ring) -> None:
            def block_at(step: jax.Array) -> Block:
                spans = queries(worker), span(visits.block(step), keys)
                return Block(problem, batch, head, *spans, step < visits.masked)

            sums, ours = _sums(block_at, visits.steps, owned, *rings), owned()
            sums["q"] *= problem.scale
            into = dataclasses.replace(problem, **outputs).source(batch, head, queries(worker))
            _tiles.store_all(*((total, ours[name], into(name)) for name, total in sums.items()))

        return Job(
            visits.steps,
            lambda worker: problem.source(batch, head, queries(worker)),
            lambda step: problem.source(batch, head, span(visits.block(step), keys)),
            work,
        )

    jobs.run(rings, job_at)


def _sums(
    block_at: Callable[[jax.Array], Block],
    steps: jax.Array,
    owned: Callable[[], dict[str, Ref]],
    key_ring: Ring,
    value_ring: Ring,
) -> dict[str, jax.Array]:
    """A step's sums stay in flight into the next step, and dP during the exponentials."""

    def visit(step: jax.Array, pending: dict[str, Pending]) -> dict[str, Pending]:
        block, tiles = block_at(step), owned() | key_ring.wait(step)
        product = block.start_scores(tiles)
        sums = _tiles.finish(pending, leaving=1)
        key_ring.release_before(step)
        tiles |= value_ring.wait(step)
        scores, slope = block.scores(_tiles.finish(product))
        dweights = block.start_weight_gradients(tiles)  # Any sooner, and masks would spill.
        ds = block.score_gradients(tiles, block.weights(tiles, scores), dweights, slope)
        value_ring.release(step)
        ds = ds.astype(tiles["q"].dtype)
        return {
            name: _tiles.start(ds, tiles[_PARTNERS[name]], add_to=total, only_copied=True)
            for name, total in sums.items()
        }

    zeros = {n: _tiles.no_sums(x.shape) for n, x in owned().items() if n in _PARTNERS}
    sums = _tiles.finish(lax.fori_loop(0, steps, visit, zeros))
    key_ring.release_before(steps)
    return sums
