"""The gradients of k and v: workers own keys, and the queries of a group stream past them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._pipeline import Ring, specialise
from brojax.pallas._tiles import Ref, span
from brojax.pallas.attention import _limits
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify, grid


def key_gradients(problem: Problem) -> dict[str, jax.Array]:
    """Padded gradients, by their operands' names."""
    if problem.bias is not None:
        problem = dataclasses.replace(problem, bias=problem.bias.mT)
    if problem.k.shape[-1] <= 128:
        return _gradients(problem, "kv")
    return _gradients(problem, "k") | _gradients(problem, "v")  # Registers hold only one.


def _gradients(problem: Problem, wanted: str) -> dict[str, jax.Array]:
    batch, length, key_heads, size = problem.k.shape
    queries = problem.tiling.dkv_queries
    parts = _limits.parts_of_a_group(problem.group, length, batch * key_heads, problem.card)
    workers = _limits.workers(length, batch * key_heads * parts, problem.card)
    schedule = Schedule.along_last_axis(classify(problem, queries, workers * ROWS).mT)
    output = jax.ShapeDtypeStruct((batch, length, key_heads * parts, size), problem.k.dtype)
    owned, streamed = (("v",), ("delta",)) if "k" in wanted else ((), ())
    scratch = (
        Ring.scratch(1, **problem.buffers(workers, ROWS, "k", "grid_cells", *owned)),
        Ring.scratch(workers, **problem.buffers(2, queries, "q", "grid_bias", "lse")),
        Ring.scratch(
            workers, **problem.buffers(1 if wanted == "k" else 2, queries, "g", *streamed)
        ),
    )
    gradients = launch(
        functools.partial(_kernel, heads=problem.group // parts, workers=workers),
        (problem, schedule),
        dict.fromkeys(wanted, output),
        scratch,
        name=f"attention_d{wanted}",
        grid=grid(batch, key_heads * parts, schedule.count.shape[1], streamed=problem.q),
        warpgroups=workers + 1,
        cost=problem.cost(products=1 + len(wanted) + ("k" in wanted)),
    )
    if parts == 1:
        return gradients
    shape = (batch, length, key_heads, parts, size)
    return {name: x.reshape(shape).sum(3, jnp.float32) for name, x in gradients.items()}


def _kernel(inputs: Any, outputs: Any, scratch: Any, *, heads: int, workers: int) -> None:
    problem, schedule = inputs
    owned, query_ring, cotangent_ring = scratch
    batch, part, key_block = index_along("batch"), index_along("head"), index_along("block")
    schedule = schedule.read(batch, key_block)
    steps = heads * schedule.count

    def place(step: jax.Array) -> tuple[jax.Array, pl.Slice, jax.Array]:
        """A step's query head and queries, and whether it needs a mask."""
        visit, head = lax.div(step, jnp.int32(heads)), lax.rem(step, jnp.int32(heads))
        queries = span(schedule.block(visit), problem.tiling.dkv_queries)
        return part * heads + head, queries, visit < schedule.masked

    def sources(step: jax.Array) -> Callable[[str], Ref]:
        head, queries, _ = place(step)
        return functools.partial(problem.tile, batch=batch, head=head, span=queries)

    def compute(worker: jax.Array) -> None:
        keys = span(key_block * workers + worker, ROWS)
        owned.fill(worker, lambda name: problem.tile(name, batch, part * heads, keys))
        ours = owned.wait(worker)

        def visit(step: jax.Array, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
            head, queries, needs_mask = place(step)
            block = Block(problem, batch, head, queries, keys, needs_mask, transposed=True)
            tiles = owned.tiles(worker) | cotangent_ring.wait(step)
            centred = [block.centred_weight_gradients(tiles)] if "k" in sums else []
            if "v" not in sums:
                cotangent_ring.release(step, after_loads=True)
            tiles |= query_ring.wait(step)
            scores, slope = block.scores(tiles)
            scores, *centred = block.mask(
                scores, *(x if slope is None else x * slope for x in centred)
            )
            weights = block.weights(tiles, scores)
            ds = [(weights * x).astype(problem.q.dtype) for x in centred]
            new = {}
            if "v" in sums:  # dv = Pᵀ g
                weights = weights.astype(problem.q.dtype)
                new["v"] = _tiles.matmul(weights, tiles["g"], add_to=sums["v"], only_copied=True)
            if "k" in sums:  # dk = scale·dSᵀ q
                new["k"] = _tiles.matmul(ds[0], tiles["q"], add_to=sums["k"], only_copied=True)
            query_ring.release(step, after_loads=True)
            if "v" in sums:
                cotangent_ring.release(step)  # The one fence serves both rings.
            return new

        zeros = {name: _tiles.full(ours["k"].shape, 0.0) for name in outputs}
        sums = lax.fori_loop(0, steps, visit, zeros)
        if "k" in sums:
            sums["k"] *= problem.scale
        _tiles.store_all(
            *(
                (total, ours.get(name, ours["k"]), outputs[name].at[batch, keys, part])
                for name, total in sums.items()
            )
        )

    specialise(workers, (cotangent_ring, query_ring), steps, sources, compute)
