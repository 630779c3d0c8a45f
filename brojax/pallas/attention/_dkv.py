"""The gradients of k and v: workers own keys, and the queries of a group stream past them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas import _tiles
from brojax.pallas._launch import launch
from brojax.pallas._layouts import Ref
from brojax.pallas._tiles import Pending, Ring, span
from brojax.pallas.attention import _limits
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._jobs import Job, Jobs
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify, joined


def key_gradients(problem: Problem) -> dict[str, jax.Array]:
    """Padded gradients, by their operands' names."""
    if problem.k.shape[-1] <= 128:
        return _gradients(problem, "kv")
    return _gradients(problem, "k") | _gradients(problem, "v")  # Registers hold only one.


def _gradients(problem: Problem, wanted: str) -> dict[str, jax.Array]:
    batch, length, key_heads, size = problem.k.shape
    parts = _limits.parts_of_a_group(problem.group, length, batch * key_heads, problem.card)
    workers = _limits.workers(length, batch * key_heads * parts, problem.card)
    values, deltas = (("v",), ("delta",)) if "k" in wanted else ((), ())
    owned, streamed = ("k", "grid_cells", *values), (("q", "grid_bias", "lse"), ("g", *deltas))
    tile, workers = problem.tiling("attention_dkv", workers, owned, streamed)
    kinds = joined(classify(problem, tile.size, workers * ROWS), problem.group // parts)
    schedule = Schedule.along_last_axis(kinds.mT)
    output = jax.ShapeDtypeStruct((batch, length, key_heads * parts, size), problem.k.dtype)
    shape = batch, key_heads * parts, schedule.count.shape[-1]
    jobs, rings = Jobs.plan(problem, shape, workers, tile, owned, streamed)
    gradients = launch(
        functools.partial(_kernel, jobs=jobs, queries=tile.size, heads=problem.group // parts),
        (problem.transposed(), schedule),
        dict.fromkeys(wanted, output),
        rings,
        name=f"attention_d{wanted}",
        cost=problem.cost(products=1 + len(wanted) + ("k" in wanted)),
        **jobs.grid,
    )
    if parts == 1:
        return gradients
    by_part = batch, length, key_heads, parts, size
    return {name: x.reshape(by_part).sum(3, jnp.float32) for name, x in gradients.items()}


def _kernel(inputs: Any, outputs: Any, rings: Any, *, jobs: Jobs, queries: int, heads: int) -> None:
    problem, schedule = inputs

    def job_at(batch: jax.Array, head: jax.Array, tile: jax.Array) -> Job:
        """`head` is a part of a group."""
        visits = schedule.read(batch, head, tile)

        def keys(worker: Any) -> pl.Slice:
            return span(tile * jobs.workers + worker, ROWS)

        def place(step: jax.Array) -> tuple[jax.Array, pl.Slice]:
            """A step's query head and queries."""
            visit, within = lax.div(step, jnp.int32(heads)), lax.rem(step, jnp.int32(heads))
            return head * heads + within, span(visits.block(visit), queries)

        def work(worker: jax.Array, owned: Callable[[], dict[str, Ref]], *rings: Ring) -> None:
            def block_at(step: jax.Array) -> Block:
                masked = step < heads * visits.masked
                return Block(problem, batch, *place(step), keys(worker), masked, transposed=True)

            sums, ours = _sums([*outputs], block_at, heads * visits.steps, owned, *rings), owned()
            if "k" in sums:
                sums["k"] *= problem.scale
            _tiles.store_all(
                *(
                    (total, ours.get(name, ours["k"]), outputs[name].at[batch, keys(worker), head])
                    for name, total in sums.items()
                )
            )

        return Job(
            heads * visits.steps,
            lambda worker: problem.source(batch, head * heads, keys(worker)),
            lambda step: problem.source(batch, *place(step)),
            work,
        )

    jobs.run(rings, job_at)


def _sums(
    wanted: list[str],
    block_at: Callable[[jax.Array], Block],
    steps: jax.Array,
    owned: Callable[[], dict[str, Ref]],
    query_ring: Ring,
    cotangent_ring: Ring,
) -> dict[str, jax.Array]:
    """A step's sums stay in flight into the next step, and dP during the exponentials."""

    def release_before(step: jax.Array) -> None:
        query_ring.release_before(step, after_loads=True)
        if "v" in wanted:
            cotangent_ring.release_before(step)  # The one fence serves both rings.

    def visit(step: jax.Array, pending: dict[str, Pending]) -> dict[str, Pending]:
        block, tiles = block_at(step), owned() | query_ring.wait(step)
        product = block.start_scores(tiles)
        sums = _tiles.finish(pending, leaving=1)
        release_before(step)
        tiles |= cotangent_ring.wait(step)
        scores, slope = block.scores(_tiles.finish(product))
        dweights = block.start_weight_gradients(tiles) if "k" in wanted else None
        weights = block.weights(tiles, scores)
        factors = {"v": (weights, tiles["g"])}  # dv = Pᵀ g, and dk = scale·dSᵀ q.
        if dweights is not None:
            factors["k"] = block.score_gradients(tiles, weights, dweights, slope), tiles["q"]
        if "v" not in wanted:
            cotangent_ring.release(step, after_loads=True)
        factors = {name: (a.astype(b.dtype), b) for name, (a, b) in factors.items()}
        return {
            name: _tiles.start(*factors[name], add_to=total, only_copied=True)
            for name, total in sums.items()
        }

    zeros = dict.fromkeys(wanted, _tiles.no_sums(owned()["k"].shape))
    sums = _tiles.finish(lax.fori_loop(0, steps, visit, zeros))
    release_before(steps)
    return sums
