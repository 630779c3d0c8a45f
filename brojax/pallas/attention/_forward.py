"""The forward kernel: each worker owns 64 queries, and keys and values stream past them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax._attention_spec import Scoring, Visibility
from brojax.pallas import _tiles
from brojax.pallas._launch import launch, unravel
from brojax.pallas._padding import crop
from brojax.pallas._pipeline import Ring
from brojax.pallas._tiles import Pending, Ref, span
from brojax.pallas.attention._block import Block, exp_difference, score_unit
from brojax.pallas.attention._jobs import Job, Jobs
from brojax.pallas.attention._limits import ROWS
from brojax.pallas.attention._problem import Problem, prepare
from brojax.pallas.attention._schedule import Schedule, classify, stretch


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
    out, lse = attend(problem, "attention_forward", workers=problem.query_workers)
    return crop(out, q), jnp.where(lse == -jnp.inf, 0, lse)[..., : q.shape[1]]


def attend(
    problem: Problem, name: str, *, workers: int, splits: int = 1, decoded: int = 0
) -> tuple[Float[Array, "parts T H D"], Float[Array, "parts H padded"]]:
    """The padded output and log-sum-exp (-inf if it sees nothing) of each split of the keys.

    In decoding, the rows fit in one tile, and repeat the bounds of the first `decoded`.
    """
    (batch, length, heads, size), tile = problem.q.shape, problem.tiling(name)
    schedule = None
    if not decoded:
        schedule = Schedule.along_last_axis(classify(problem, workers * ROWS, tile.size))
    outputs = (
        jax.ShapeDtypeStruct((batch * splits, length, heads, size), problem.q.dtype),
        jax.ShapeDtypeStruct((batch * splits, heads, problem.first.shape[1]), jnp.float32),
    )
    shape = batch * splits, heads, pl.cdiv(length, workers * ROWS)
    streamed = ("k", "grid_cells"), ("v",)
    jobs, rings = Jobs.plan(problem, shape, workers, tile, ("q", "grid_bias"), streamed)
    turns = plgpu.Barrier(num_barriers=2) if workers == 2 else None
    return launch(
        functools.partial(_kernel, jobs=jobs, keys=tile.size, splits=splits, decoded=decoded),
        (problem, schedule),
        outputs,
        (rings, plgpu.SMEM((workers, ROWS), jnp.float32), turns),
        name=name,
        cost=problem.cost(products=2),
        **jobs.grid,
    )


def _kernel(
    inputs: Any, outputs: Any, scratch: Any, *, jobs: Jobs, keys: int, splits: int, decoded: int
) -> None:
    (problem, schedule), (out_ref, lse_ref) = inputs, outputs
    rings, lse_staging, turn_barriers = scratch

    def job_at(batch: jax.Array, head: jax.Array, tile: jax.Array) -> Job:
        row, (batch, split) = batch, unravel(batch, (problem.q.shape[0], splits))
        # Under a causal mask the last queries take longest, so they start first.
        tile = pl.cdiv(problem.q.shape[1], jobs.workers * ROWS) - 1 - tile
        visits = stretch(problem, batch, decoded, keys) if decoded else schedule.read(batch, tile)
        steps = lax.div(visits.steps - split + splits - 1, jnp.int32(splits))

        def queries(worker: Any) -> pl.Slice:
            return span(tile * jobs.workers + worker, ROWS)

        def keys_at(step: jax.Array) -> pl.Slice:
            return span(visits.block(step * splits + split), keys)

        def work(worker: jax.Array, owned: Callable[[], dict[str, Ref]], *rings: Ring) -> None:
            def block_at(step: jax.Array) -> Block:
                needs_mask = step * splits + split < visits.masked
                return Block(problem, batch, head, queries(worker), keys_at(step), needs_mask)

            turns = _Turns(turn_barriers, worker)
            out, lse = _weighted_mean(problem, block_at, steps, owned, *rings, turns=turns)
            _tiles.store_all(
                (out, owned()["q"], out_ref.at[row, queries(worker), head]),
                (lse, lse_staging.at[worker], lse_ref.at[row, head, queries(worker)]),
            )

        return Job(
            steps,
            lambda worker: problem.source(batch, head, queries(worker)),
            lambda step: problem.source(batch, head, keys_at(step)),
            work,
        )

    jobs.run(rings, job_at, lambda worker: _Turns(turn_barriers, worker))


class _Softmax(NamedTuple):
    """Weights are relative to the top score so far. When it rises, earlier sums shrink."""

    weights: jax.Array
    shrink: jax.Array
    top: jax.Array
    total: jax.Array


def _weighted_mean(
    problem: Problem,
    block_at: Callable[[jax.Array], Block],
    steps: jax.Array,
    owned: Callable[[], dict[str, Ref]],
    key_ring: Ring,
    value_ring: Ring,
    *,
    turns: "_Turns",
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp. One step's `P v` is in flight during the next's softmax."""

    def start_scores(step: jax.Array) -> Pending:
        tiles = owned() | key_ring.wait(step)
        turns.take()
        return block_at(step).start_scores(tiles)

    def softmax(step: jax.Array, product: jax.Array, top: jax.Array, total: jax.Array) -> _Softmax:
        key_ring.release(step)
        scores, _ = block_at(step).scores(product)
        new_top = jnp.maximum(top, scores.max(axis=1))
        shift = jnp.where(new_top == -jnp.inf, 0.0, new_top)
        # Subtracted first, so that it is exactly 1 while the top stays and no error builds up.
        shrink = jnp.exp2((top - shift) * (score_unit(problem) * math.log2(math.e)))
        weights = exp_difference(problem, scores, _tiles.per_row(shift, scores.shape))
        return _Softmax(weights, shrink, new_top, total * shrink + weights.sum(axis=1))

    def prepare_output(step: jax.Array, out: Pending, soft: _Softmax) -> Callable[[], Pending]:
        earlier = _tiles.finish(out)
        value_ring.release_before(step)
        earlier *= _tiles.per_row(soft.shrink, earlier.shape)
        weights = lax.optimization_barrier(soft.weights.astype(problem.v.dtype))
        values = value_ring.wait(step)["v"]
        return functools.partial(_tiles.start, weights, values, add_to=earlier, only_copied=True)

    # The loop's edge lies between the softmax and the wait. Or ptxas would move the wait first.
    def visit(step: jax.Array, carry: tuple[Pending, _Softmax]) -> tuple[Pending, _Softmax]:
        start_output, (_, soft) = prepare_output(step - 1, *carry), carry
        product, out = start_scores(step), start_output()
        turns.hand_over()
        return out, softmax(step, _tiles.finish(product, leaving=1), soft.top, soft.total)

    def visit_all(zeros: jax.Array, top: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
        product = start_scores(first := jnp.int32(0))
        turns.hand_over()
        soft = softmax(first, _tiles.finish(product), top, total)
        pending, soft = lax.fori_loop(first + 1, steps, visit, (Pending(zeros), soft))
        out = _tiles.finish(prepare_output(steps - 1, pending, soft)())
        value_ring.release(steps - 1)
        return out, soft.top, soft.total

    out, top, total = lax.cond(
        steps > 0,
        visit_all,
        lambda *nothing: nothing,
        _tiles.full(owned()["q"].shape, 0.0),
        _tiles.full((ROWS,), -jnp.inf, layout=_tiles.PER_ROW),
        _tiles.full((ROWS,), 0.0, layout=_tiles.PER_ROW),
    )
    total = jnp.where(total == 0, 1.0, total)
    return out * _tiles.per_row(1 / total, out.shape), top * score_unit(problem) + jnp.log(total)


class _Turns(NamedTuple):
    """Two workers take turns to start their wgmmas, so that each one's softmax hides behind the
    other's products. It guards no data.
    """

    barriers: Ref | None
    worker: jax.Array

    def __enter__(self) -> None:
        pl.when(self.worker == 1)(self.hand_over)

    def take(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.worker])

    def hand_over(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(self.barriers.at[1 - self.worker])

    def __exit__(self, *_: object) -> None:
        pl.when(self.worker == 0)(self.take)
