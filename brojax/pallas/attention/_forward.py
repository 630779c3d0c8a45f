"""The forward kernel: each worker owns 64 queries, and keys and values stream past them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax._attention_spec import Scoring, Visibility
from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._padding import crop
from brojax.pallas._pipeline import Ring, specialise
from brojax.pallas._tiles import Ref, span
from brojax.pallas.attention._block import Block, exp_difference, score_unit
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem, prepare
from brojax.pallas.attention._schedule import Schedule, classify, grid, stretch


# Under jit, a model's layers share one trace of the kernel, and one lowering.
@functools.partial(jax.jit, static_argnames="span")
def forward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    visibility: Visibility,
    scoring: Scoring,
    *,
    span: int | None = None,
) -> tuple[Float[Array, "B T H D"], Float[Array, "B H T"]]:
    """The output and the scores' log-sum-exp. Both are 0 for a query that sees nothing."""
    problem = prepare(q, k, v, visibility, scoring, span)
    keys, workers = problem.tiling.forward_keys, problem.query_workers
    out, lse = attend(problem, "attention_forward", keys=keys, workers=workers)
    return crop(out, q), jnp.where(lse == -jnp.inf, 0, lse)[..., : q.shape[1]]


def attend(
    problem: Problem,
    name: str,
    *,
    keys: int,
    workers: int,
    slots: int = 2,
    splits: int = 1,
    decoded: int = 0,
) -> tuple[Float[Array, "parts T H D"], Float[Array, "parts H padded"]]:
    """The padded output and log-sum-exp (-inf if it sees nothing) of each split of the keys.

    In decoding, the rows fit in one block, and repeat the bounds of the first `decoded`.
    """
    batch, length, heads, size = problem.q.shape
    schedule = None if decoded else Schedule.along_last_axis(classify(problem, workers * ROWS, keys))
    outputs = (
        jax.ShapeDtypeStruct((batch * splits, length, heads, size), problem.q.dtype),
        jax.ShapeDtypeStruct((batch * splits, heads, problem.first.shape[1]), jnp.float32),
    )
    scratch = (
        Ring.scratch(1, **problem.buffers(workers, ROWS, "q", "grid_bias")),
        Ring.scratch(workers, **problem.buffers(slots, keys, "k", "grid_cells")),
        Ring.scratch(workers, **problem.buffers(slots, keys, "v")),
        plgpu.SMEM((workers, ROWS), jnp.float32),
        plgpu.Barrier(num_barriers=2) if workers == 2 else None,
    )
    return launch(
        functools.partial(_kernel, keys=keys, workers=workers, splits=splits, decoded=decoded),
        (problem, schedule),
        outputs,
        scratch,
        name=name,
        grid=grid(batch * splits, heads, pl.cdiv(length, workers * ROWS), streamed=problem.k),
        warpgroups=workers + 1,
        cost=problem.cost(products=2),
    )


def _kernel(
    inputs: Any, outputs: Any, scratch: Any, *, keys: int, workers: int, splits: int, decoded: int
) -> None:
    problem, schedule = inputs
    out_ref, lse_ref = outputs
    owned, key_ring, value_ring, lse_staging, turn_barriers = scratch
    row, head = index_along("batch"), index_along("head")
    batch, split = lax.div(row, jnp.int32(splits)), lax.rem(row, jnp.int32(splits))
    # Under a causal mask the last queries take longest, so they start first.
    query_block = pl.cdiv(problem.q.shape[1], workers * ROWS) - 1 - index_along("block")
    schedule = (
        stretch(problem, batch, decoded, keys) if decoded else schedule.read(batch, query_block)
    )
    steps = lax.div(schedule.count - split + splits - 1, jnp.int32(splits))

    def keys_at(step: jax.Array) -> pl.Slice:
        return span(schedule.block(step * splits + split), keys)

    def sources(step: jax.Array) -> Callable[[str], Ref]:
        return functools.partial(problem.tile, batch=batch, head=head, span=keys_at(step))

    def compute(worker: jax.Array) -> None:
        queries = span(query_block * workers + worker, ROWS)
        owned.fill(worker, lambda name: problem.tile(name, batch, head, queries))
        ours = owned.wait(worker)
        turns = _Turns(turn_barriers, worker)

        def visit(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            out, top, total = carry
            needs_mask = step * splits + split < schedule.masked
            block = Block(problem, batch, head, queries, keys_at(step), needs_mask)
            scores, _ = block.scores(ours | key_ring.wait(step), once_started=turns.hand_over)
            key_ring.release(step)
            (scores,) = block.mask(scores)

            # Weights are relative to the top score so far. When it rises, earlier sums shrink.
            new_top = jnp.maximum(top, scores.max(axis=1))
            shift = jnp.where(new_top == -jnp.inf, 0.0, new_top)
            # Subtracted first, so that it is exactly 1 while the top stays and no error builds up.
            shrink = jnp.exp2((top - shift) * (score_unit(problem) * math.log2(math.e)))
            weights = exp_difference(problem, scores, _tiles.per_row(shift, scores.shape))
            total = total * shrink + weights.sum(axis=1)
            out *= _tiles.per_row(shrink, out.shape)
            weights = weights.astype(problem.v.dtype)

            values = value_ring.wait(step)["v"]
            turns.take()
            out = _tiles.matmul(weights, values, add_to=out, only_copied=True)
            value_ring.release(step)
            return out, new_top, total

        start = (
            _tiles.full(ours["q"].shape, 0.0),
            _tiles.full((ROWS,), -jnp.inf, layout=_tiles.PER_ROW),
            _tiles.full((ROWS,), 0.0, layout=_tiles.PER_ROW),
        )
        turns.begin()
        out, top, total = lax.fori_loop(0, steps, visit, start)
        turns.end()

        total = jnp.where(total == 0, 1.0, total)
        _tiles.store_all(
            (out * _tiles.per_row(1 / total, out.shape), ours["q"], out_ref.at[row, queries, head]),
            (
                top * score_unit(problem) + jnp.log(total),
                lse_staging.at[worker],
                lse_ref.at[row, head, queries],
            ),
        )

    specialise(workers, (key_ring, value_ring), steps, sources, compute)


class _Turns:
    """Two workers take turns at the tensor cores, so that each one's softmax hides behind the
    other's matmuls. A turn is one step's `P v` and the next step's `q kᵀ`. It guards no data.
    """

    def __init__(self, barriers: Ref | None, worker: jax.Array) -> None:
        self.barriers, self.worker = barriers, worker

    def begin(self) -> None:
        pl.when(self.worker == 1)(self.hand_over)
        self.take()

    def take(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.worker])

    def hand_over(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(self.barriers.at[1 - self.worker])

    def end(self) -> None:
        pl.when(self.worker == 0)(self.hand_over)
