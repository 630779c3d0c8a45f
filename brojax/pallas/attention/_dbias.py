"""The gradient of a dense bias: a worker owns one block of it, and sums over all that share it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch, unravel
from brojax.pallas._pipeline import Ring, Source, specialise
from brojax.pallas._tiles import span
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem
from brojax.pallas.attention._schedule import Schedule, classify


def bias_gradient(problem: Problem) -> Float[Array, "#B #H #T #S"]:
    """Padded, in float32. It takes the bias's memory, however far the bias is broadcast."""
    kinds = classify(problem, ROWS, ROWS)[:, None].repeat(problem.q.shape[2], axis=1)
    # Split each of the four axes into the part that the bias has and the part that it lacks.
    sizes = list(zip(kinds.shape, problem.bias.shape, strict=True))
    kept = tuple(blocks if size > 1 else 1 for blocks, size in sizes)
    summed = tuple(1 if size > 1 else blocks for blocks, size in sizes)
    kinds = kinds.reshape([n for pair in zip(kept, summed, strict=True) for n in pair])
    kinds = kinds.transpose(0, 2, 4, 6, 1, 3, 5, 7).reshape(math.prod(kept), math.prod(summed))

    slots = 2 if problem.q.shape[-1] <= 128 else 1
    scratch = (
        Ring.scratch(1, **problem.buffers(slots, ROWS, "q", "g", "lse", "delta", "k", "v")),
        _tiles.tiled(ROWS, ROWS, dtype=jnp.float32),
    )
    gradient = launch(
        functools.partial(_kernel, kept=kept, summed=summed),
        (problem, Schedule.along_last_axis(kinds)),
        jax.ShapeDtypeStruct((*kept[:2], kept[2] * ROWS, kept[3] * ROWS), jnp.float32),
        scratch,
        name="attention_dbias",
        grid={"block": math.prod(kept)},
        warpgroups=2,
        cost=problem.cost(products=2),
    )
    return gradient.sum([axis for axis in (2, 3) if problem.bias.shape[axis] == 1], keepdims=True)


def _kernel(
    inputs: Any, output: Any, scratch: Any, *, kept: tuple[int, ...], summed: tuple[int, ...]
) -> None:
    problem, schedule = inputs
    ring, staging = scratch
    schedule = schedule.read(index_along("block"))
    ours = unravel(index_along("block"), kept)

    def block_at(step: jax.Array) -> Block:
        offsets = unravel(schedule.block(step), summed)
        batch, head, i, j = (at + offset for at, offset in zip(ours, offsets, strict=True))
        return Block(problem, batch, head, span(i, ROWS), span(j, ROWS), step < schedule.masked)

    def sources(step: jax.Array) -> Source:
        block = block_at(step)
        spans = {"k": block.keys, "v": block.keys}
        return lambda n: problem.source(block.batch, block.head, spans.get(n, block.queries))(n)

    def visit(step: jax.Array, total: jax.Array) -> jax.Array:
        block, tiles = block_at(step), ring.wait(step)
        product, dweights = block.start_scores(tiles), block.start_weight_gradients(tiles)
        scores, _ = block.scores(_tiles.finish(product, leaving=1))
        total += block.score_gradients(tiles, block.weights(tiles, scores), dweights, None)
        ring.release(step, after_loads=True)
        return total

    def compute(worker: jax.Array) -> None:
        total = lax.fori_loop(0, schedule.steps, visit, _tiles.full((ROWS, ROWS), 0.0))
        batch, head, i, j = ours
        _tiles.store(total, staging, output.at[batch, head, span(i, ROWS), span(j, ROWS)])

    specialise(1, ring, schedule.steps, sources, compute)
