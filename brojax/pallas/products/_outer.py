"""The gradient of a grouped product's matrices: for each group, `aᵀ b` over its tiles.

A block owns one part of the matrix for a range of groups. It streams their rows in order, and
stores its sums whenever a group ends. So nothing is added atomically, and nothing is cleared first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from brojax.pallas import _tiles
from brojax.pallas._cards import kernel_card
from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._layouts import Ref, Source, tiled
from brojax.pallas._padding import pad
from brojax.pallas._tiles import Ring, slots_that_fit, span
from brojax.pallas.products._limits import DEPTH, MOST_ROWS, ROWS, wide

_ROUNDS = 8  # Blocks for each multiprocessor, so that a crowded group leaves few of them idle.


@functools.partial(jax.jit, static_argnames=("count", "dtype"))
def grouped_outer(
    a: Float[Array, "tiles rows K"],
    b: Float[Array, "tiles rows N"],
    groups: Int[Array, " tiles"],
    filled: Int[Array, ""],
    *,
    count: int,
    dtype: DTypeLike,
) -> Float[Array, "count K N"]:
    """The sum of `a[i].T @ b[i]` over each group's tiles, among the first `filled`."""
    tiling, card = wide("grouped_outer", dtype), kernel_card()
    workers, columns, slots, _ = tiling
    height, width, tiles = a.shape[2], b.shape[2], jnp.arange(len(a), dtype=jnp.int32)
    groups, order = lax.sort_key_val(jnp.where(tiles < filled, groups, count), tiles)
    starts = (groups[None] < jnp.arange(count + 1)[:, None]).sum(1, dtype=jnp.int32)
    a, b = (pad(x, {1: 8, 2: DEPTH}) for x in (a, b))

    def buffers(slots: int) -> dict[str, Any]:
        return {
            "a": tiled(slots, tiling.depth, MOST_ROWS, dtype=a.dtype),
            "b": tiled(slots, tiling.depth, workers * columns, dtype=b.dtype),
        }

    staging = tiled(workers, ROWS, columns, dtype=dtype)
    slots = min(slots, slots_that_fit(buffers(1), staging, card.shared_memory))
    down, across = pl.cdiv(height, MOST_ROWS), pl.cdiv(width, workers * columns)
    each = max(count * down * across // (_ROUNDS * card.multiprocessors), 1)
    out = launch(
        functools.partial(_kernel, each=each),
        (a, b, order, starts),
        jax.ShapeDtypeStruct((count, a.shape[2], b.shape[2]), dtype),
        (_tiles.ring(workers, **buffers(slots)), staging),
        name="grouped_outer",
        grid={"range": pl.cdiv(count, each), "down": down, "across": across},
        warpgroups=_tiles.warpgroups(workers),
        cost=Cost(2 * a.size * b.shape[2]),
    )
    return out[:, :height, :width]


def _kernel(inputs: Any, out: Ref, scratch: Any, *, each: int) -> None:
    (a, b, order, starts), (ring, staging) = inputs, scratch
    (workers, _, columns), depth = staging.shape, ring.buffers["a"].shape[1]
    down, across = index_along("down"), index_along("across")
    first = index_along("range") * each
    end, origin = jnp.minimum(first + each, out.shape[0]), starts[first]
    per_tile = jnp.int32(pl.cdiv(a.shape[1], depth))

    def steps_before(group: Array) -> Array:
        return (starts[group] - origin) * per_tile

    def sources(step: Array) -> Source:
        tile, rows = order[origin + lax.div(step, per_tile)], span(lax.rem(step, per_tile), depth)
        return {
            "a": a.at[tile, rows, span(down, MOST_ROWS)],
            "b": b.at[tile, rows, span(across, workers * columns)],
        }.get

    def compute(worker: Array, ring: Ring) -> None:
        def add(step: Array, sums: Array) -> Array:
            tiles = ring.wait(step)
            own = tiles["b"].at[:, span(worker, columns)]
            sums = _tiles.matmul(tiles["a"], own, add_to=sums, transpose_a=True, only_copied=True)
            ring.release(step)
            return sums

        @pl.loop(first, end)
        def _(group: Array) -> None:
            zeros = _tiles.full((MOST_ROWS, columns), 0.0)
            sums = _tiles.fold(steps_before(group), steps_before(group + 1), add, zeros)
            for i in range(MOST_ROWS // ROWS):
                rows = span(down * (MOST_ROWS // ROWS) + i, ROWS)
                place = out.at[group, rows, span(across * workers + worker, columns)]
                _tiles.start_store(sums[i * ROWS : (i + 1) * ROWS], staging.at[worker], place)

        _tiles.wait_for_stores()

    _tiles.stream(workers, [ring], steps_before(end), sources, compute)
