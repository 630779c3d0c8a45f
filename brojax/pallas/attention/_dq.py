"""The gradients of q and of the grid bias: workers own queries, and keys stream past them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._pipeline import Ring, specialise
from brojax.pallas._tiles import Ref, span
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify, grid

# Each gradient is dS times the tile that its operand was multiplied by.
_PARTNERS = {"q": "k", "grid_bias": "grid_cells"}


def query_gradients(problem: Problem) -> dict[str, jax.Array]:
    """Padded gradients, by their operands' names."""
    batch, _, heads, size = problem.q.shape
    keys, workers = problem.tiling.dq_keys, problem.query_workers
    schedule = Schedule.along_last_axis(classify(problem, workers * ROWS, keys))
    outputs = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype)
        for name in _PARTNERS
        if (x := getattr(problem, name)) is not None
    }
    scratch = (
        Ring.scratch(1, **problem.buffers(workers, ROWS, "q", "grid_bias", "g", "lse", "delta")),
        Ring.scratch(workers, **problem.buffers(2, keys, "k", "grid_cells")),
        Ring.scratch(workers, **problem.buffers(2 if size <= 128 else 1, keys, "v")),
    )
    return launch(
        _kernel,
        (problem, schedule),
        outputs,
        scratch,
        name="attention_dq",
        grid=grid(batch, heads, schedule.count.shape[1], streamed=problem.k),
        warpgroups=workers + 1,
        cost=problem.cost(products=3),
    )


def _kernel(inputs: Any, outputs: Any, scratch: Any) -> None:
    problem, schedule = inputs
    owned, key_ring, value_ring = scratch
    batch, head, workers = index_along("batch"), index_along("head"), problem.query_workers
    query_block = schedule.count.shape[1] - 1 - index_along("block")
    schedule = schedule.read(batch, query_block)

    def keys_at(step: jax.Array) -> pl.Slice:
        return span(schedule.block(step), problem.tiling.dq_keys)

    def sources(step: jax.Array) -> Callable[[str], Ref]:
        return functools.partial(problem.tile, batch=batch, head=head, span=keys_at(step))

    def compute(worker: jax.Array) -> None:
        queries = span(query_block * workers + worker, ROWS)
        owned.fill(worker, lambda name: problem.tile(name, batch, head, queries))
        ours = owned.wait(worker)

        def visit(step: jax.Array, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
            block = Block(problem, batch, head, queries, keys_at(step), step < schedule.masked)
            tiles = owned.tiles(worker) | value_ring.wait(step)
            centred = block.centred_weight_gradients(tiles)
            value_ring.release(step)
            tiles |= key_ring.wait(step)
            scores, slope = block.scores(tiles)
            scores, centred = block.mask(scores, centred if slope is None else centred * slope)
            ds = (block.weights(tiles, scores) * centred).astype(problem.q.dtype)
            sums = {
                name: _tiles.matmul(ds, tiles[_PARTNERS[name]], add_to=total, only_copied=True)
                for name, total in sums.items()
            }
            key_ring.release(step)
            return sums

        zeros = {name: _tiles.full(ours[name].shape, 0.0) for name in outputs}
        sums = lax.fori_loop(0, schedule.count, visit, zeros)
        stores = [(sums["q"] * problem.scale, ours["q"], outputs["q"].at[batch, queries, head])]
        if "grid_bias" in sums:
            destination = outputs["grid_bias"].at[batch, head, queries]
            stores.append((sums["grid_bias"], ours["grid_bias"], destination))
        _tiles.store_all(*stores)

    specialise(workers, (value_ring, key_ring), schedule.count, sources, compute)
