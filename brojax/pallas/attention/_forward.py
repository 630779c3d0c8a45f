"""The forward kernel: each worker owns a tile of queries, and keys and values stream past them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax._attention_spec import Attended, Scoring, Visibility
from brojax.pallas import _tiles
from brojax.pallas._launch import launch, unravel
from brojax.pallas._layouts import Ref
from brojax.pallas._tiles import Ring, span
from brojax.pallas.attention._block import Block
from brojax.pallas.attention._jobs import Job, Jobs
from brojax.pallas.attention._problem import Problem, prepare
from brojax.pallas.attention._schedule import Schedule, classify, stretch
from brojax.pallas.attention._softmax import Softmax, Turns

OPERANDS = ("q", "grid_bias"), (("k", "grid_cells"), ("v",))  # Owned, and streamed.


# Under jit, a model's layers share one trace of the kernel, and one lowering.
@functools.partial(jax.jit, static_argnames="span")
def forward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    visibility: Visibility,
    scoring: Scoring,
    *,
    span: int | None = None,
) -> Attended:
    problem = prepare(q, k, v, visibility, scoring, span)
    out, *terms = attend(problem, "attention_forward", workers=problem.query_workers)
    out = out[:, : q.shape[1], :, : v.shape[-1]]
    return Attended.from_parts(out, *(x[..., : q.shape[1]] for x in terms))


def attend(
    problem: Problem, name: str, *, workers: int, splits: int = 1, decoded: int = 0
) -> tuple[Array, ...]:
    """The padded arguments of `Attended.from_parts`, with a row for each split of the keys.

    In decoding, the rows fit in one tile, and repeat the bounds of the first `decoded`.
    """
    batch, length, heads, size = problem.q.shape
    tile, workers = problem.tiling(name, workers, *OPERANDS)
    schedule = None
    if not decoded:
        schedule = Schedule.along_last_axis(classify(problem, workers * tile.rows, tile.size))
    out = jax.ShapeDtypeStruct((batch * splits, length, heads, size), problem.q.dtype)
    lse = jax.ShapeDtypeStruct((batch * splits, heads, problem.first.shape[1]), jnp.float32)
    terms = 1 if problem.bias is None else 2
    shape = batch * splits, heads, pl.cdiv(length, workers * tile.rows)
    jobs, rings = Jobs.plan(problem, shape, workers, tile, *OPERANDS)
    turns = _tiles.barrier(1, slots=2) if workers == 2 else None
    return launch(
        functools.partial(_kernel, jobs=jobs, keys=tile.size, splits=splits, decoded=decoded),
        (problem, schedule),
        (out, *[lse] * terms),
        (rings, plgpu.SMEM((terms * workers, tile.rows), jnp.float32), turns),
        name=name,
        cost=problem.cost(products=2),
        **jobs.grid,
    )


def _kernel(
    inputs: Any, outputs: Any, scratch: Any, *, jobs: Jobs, keys: int, splits: int, decoded: int
) -> None:
    (problem, schedule), (out_ref, *lse_refs) = inputs, outputs
    rings, lse_staging, turn_barriers = scratch
    rows = lse_staging.shape[1]

    def job_at(batch: jax.Array, head: jax.Array, tile: jax.Array) -> Job:
        row, (batch, split) = batch, unravel(batch, (problem.q.shape[0], splits))
        # Under a causal mask the last queries take longest, so they start first.
        tile = pl.cdiv(problem.q.shape[1], jobs.workers * rows) - 1 - tile
        visits = (
            stretch(problem, batch, decoded, keys) if decoded else schedule.read(batch, head, tile)
        )
        steps = lax.div(visits.steps - split + splits - 1, jnp.int32(splits))

        def queries(worker: Any) -> pl.Slice:
            return span(tile * jobs.workers + worker, rows)

        def keys_at(step: jax.Array) -> pl.Slice:
            return span(visits.block(step * splits + split), keys)

        def work(worker: jax.Array, owned: Callable[[], dict[str, Ref]], *rings: Ring) -> None:
            def block_at(step: jax.Array) -> Block:
                needs_mask = step * splits + split < visits.masked
                return Block(problem, batch, head, queries(worker), keys_at(step), needs_mask)

            softmax = Softmax(problem, block_at, owned, Turns(turn_barriers, worker), *rings)
            out, top, log_total = softmax.weighted_mean(steps)
            terms = (top + log_total,) if problem.bias is None else (top, log_total)
            ours = queries(worker)
            _tiles.store_all(
                (out, owned()["q"], out_ref.at[row, ours, head]),
                *(
                    (x, lse_staging.at[i * jobs.workers + worker], ref.at[row, head, ours])
                    for i, (x, ref) in enumerate(zip(terms, lse_refs, strict=True))
                ),
            )

        return Job(
            steps,
            lambda worker: problem.source(batch, head, queries(worker)),
            lambda step: problem.source(batch, head, keys_at(step)),
            work,
        )

    jobs.run(rings, job_at, lambda worker: Turns(turn_barriers, worker))
