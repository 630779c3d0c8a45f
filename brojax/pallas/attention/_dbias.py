"""The gradients of a bias and of slopes: a worker owns a block, and sums over all that share it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch, unravel
from brojax.pallas._layouts import Source, tiled
from brojax.pallas._tiles import Ring, span
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify


def bias_gradient(problem: Problem) -> Float[Array, "#B #H #T #S"]:
    """Padded, in float32. It takes the bias's memory, however far the bias is broadcast."""
    return _summed(problem, problem.bias.shape, of="bias")


def slope_gradient(problem: Problem) -> Float[Array, "1 H 1 1"]:
    """Each block of queries has a sum of its own, or a whole head would be one worker's job."""
    batch, length, heads, _ = problem.q.shape
    return -_summed(problem, (batch, heads, length, 1), of="slopes").sum((0, 2), keepdims=True)


def _summed(problem: Problem, shape: tuple[int, ...], *, of: str) -> jax.Array:
    """dS, times the distance for slopes, summed along the axes on which `shape` has size 1."""

    def buffers(slots: int, keys: int) -> dict[str, Any]:
        of_queries = problem.buffers(slots, ROWS, "q", "g", "lse", "delta")
        return of_queries | problem.buffers(slots, keys, "k", "v")

    def room_for(keys: int) -> int:
        staging = tiled(ROWS, keys, dtype=jnp.float32)
        return _tiles.slots_that_fit(buffers(1, keys), staging, problem.card.shared_memory)

    keys = next(keys for keys in (64, 32, 16) if room_for(keys))
    kinds = classify(problem, ROWS, keys)
    kinds = kinds.repeat(problem.q.shape[2] // kinds.shape[1], axis=1)
    # Split each of the four axes into the part that the bias has and the part that it lacks.
    sizes = list(zip(kinds.shape, shape, strict=True))
    kept = tuple(blocks if size > 1 else 1 for blocks, size in sizes)
    summed = tuple(1 if size > 1 else blocks for blocks, size in sizes)
    kinds = kinds.reshape([n for pair in zip(kept, summed, strict=True) for n in pair])
    kinds = kinds.transpose(0, 2, 4, 6, 1, 3, 5, 7).reshape(math.prod(kept), math.prod(summed))

    ring = _tiles.ring(1, **buffers(min(room_for(keys), 2), keys))
    gradient = launch(
        functools.partial(_kernel, kept=kept, summed=summed, of=of),
        (problem, Schedule.along_last_axis(kinds)),
        jax.ShapeDtypeStruct((*kept[:2], kept[2] * ROWS, kept[3] * keys), jnp.float32),
        (ring, tiled(ROWS, keys, dtype=jnp.float32)),
        name=f"attention_d{of}",
        grid={"block": math.prod(kept)},
        warpgroups=_tiles.warpgroups(1),
        cost=problem.cost(products=2),
    )
    return gradient.sum([axis for axis in (2, 3) if shape[axis] == 1], keepdims=True)


def _kernel(
    inputs: Any,
    output: Any,
    scratch: Any,
    *,
    kept: tuple[int, ...],
    summed: tuple[int, ...],
    of: str,
) -> None:
    problem, schedule = inputs
    ring, staging = scratch
    keys = staging.shape[1]
    schedule = schedule.read(index_along("block"))
    ours = unravel(index_along("block"), kept)

    def block_at(step: jax.Array) -> Block:
        offsets = unravel(schedule.block(step), summed)
        batch, head, i, j = (at + offset for at, offset in zip(ours, offsets, strict=True))
        return Block(problem, batch, head, span(i, ROWS), span(j, keys), step < schedule.masked)

    def sources(step: jax.Array) -> Source:
        block = block_at(step)
        spans = {"k": block.keys, "v": block.keys}
        return lambda n: problem.source(block.batch, block.head, spans.get(n, block.queries))(n)

    def visit(ring: Ring, step: jax.Array, total: jax.Array) -> jax.Array:
        block, tiles = block_at(step), ring.wait(step)
        product, dweights = block.start_scores(tiles), block.start_weight_gradients(tiles)
        scores, _ = block.scores(_tiles.finish(product, leaving=1))
        ds = block.score_gradients(tiles, block.weights(tiles, scores), dweights, None)
        total += ds * block.distances() if of == "slopes" else ds
        ring.release(step, after_loads=True)
        return total

    def compute(worker: jax.Array, ring: Ring) -> None:
        zeros = _tiles.full(staging.shape, 0.0)
        total = lax.fori_loop(0, schedule.steps, functools.partial(visit, ring), zeros)
        batch, head, i, j = ours
        _tiles.store(total, staging, output.at[batch, head, span(i, ROWS), span(j, keys)])

    _tiles.stream(1, [ring], schedule.steps, sources, compute)
