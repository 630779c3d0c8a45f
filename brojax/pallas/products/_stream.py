"""The loop of a matrix product in which each tile of rows picks its own matrix.

The grid is persistent: a block takes job after job, so that its next tiles are on their way while
it stores a result. Weights of another type are cast in shared memory, and so are never copied.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from brojax.pallas import _tiles
from brojax.pallas._cards import kernel_card
from brojax.pallas._launch import Cost, index_along, launch, size_in_bytes
from brojax.pallas._layouts import Source, any_layout, tiled
from brojax.pallas._registers import read
from brojax.pallas._tiles import Ring, slots_that_fit, span
from brojax.pallas.products._limits import BAND, ROWS, Tiling

# Takes a worker's sums, the further outputs, its tile and its part of the columns.
Finish = Callable[[Array, Any, Array, Array], Array]


class Operands(NamedTuple):
    """K and N are multiples of `DEPTH`, and the rows of 8."""

    x: Float[Array, "tiles rows K"]
    w: Float[Array, "G K N"] | Float[Array, "G N K"]
    groups: Int[Array, " tiles"]
    filled: Int[Array, " 1"]  # The tiles after these many hold zeros.


def multiply(
    operands: Operands,
    tiling: Tiling,
    *,
    name: str,
    transposed: bool,
    finish: Finish = lambda sums, *_: sums,
    further: Any = None,
) -> tuple[Float[Array, "tiles rows N"], Any]:
    """`finish(x[i] @ w[groups[i]])` for each tile, and the `further` outputs, which it writes."""
    x, w, *_ = operands
    (tiles, rows, depth), width, card = x.shape, w.shape[2 - transposed], kernel_card()
    workers, columns, slots, resident = tiling

    def of_weights(*leading: int, columns: int, dtype: Any) -> Any:
        shape = (columns, tiling.depth) if transposed else (tiling.depth, columns)
        return tiled(*leading, *shape, dtype=dtype)

    def buffers(slots: int) -> dict[str, Any]:
        return {
            "x": tiled(slots, rows + -rows % ROWS, tiling.depth, dtype=x.dtype),
            "w": of_weights(slots, columns=workers * columns, dtype=w.dtype),
        }

    staging = tiled(workers, ROWS, columns, dtype=x.dtype)
    cast = None if w.dtype == x.dtype else of_weights(workers, columns=columns, dtype=x.dtype)
    slots = min(slots, slots_that_fit(buffers(1), (staging, cast), card.shared_memory // resident))
    out = jax.ShapeDtypeStruct((tiles, rows, width), x.dtype)
    across = pl.cdiv(width, workers * columns)
    jobs = _Jobs(tiles, across, blocks=min(tiles * across, resident * card.multiprocessors))
    weights = min(tiles, len(w)) * size_in_bytes(w) // len(w)
    return launch(
        functools.partial(_kernel, jobs=jobs, transposed=transposed, finish=finish),
        operands,
        (out, further),
        (_tiles.ring(workers, **buffers(slots)), staging, cast),
        name=name,
        grid={"block": jobs.blocks},
        warpgroups=_tiles.warpgroups(workers),
        cost=Cost(2 * math.prod(out.shape) * depth, weights + size_in_bytes((x, out, further))),
    )


class _Jobs(NamedTuple):
    """A job is a tile of rows by a block's columns. Blocks take them in turn, band by band."""

    tiles: int
    across: int
    blocks: int

    def among(self, tiles: Array | int) -> Array:
        """How many jobs this block has in the bands that hold so many tiles."""
        tiles = jnp.minimum(BAND * _div(tiles + BAND - 1, BAND), self.tiles)
        return _div(tiles * self.across + self.blocks - 1 - index_along("block"), self.blocks)

    def place(self, nth: Array) -> tuple[Array, Array]:
        """The tile of this block's nth job, and how far across it lies."""
        job = index_along("block") + nth * self.blocks
        first = BAND * _div(job, BAND * self.across)
        within, height = job - first * self.across, jnp.minimum(BAND, self.tiles - first)
        return first + lax.rem(within, height), _div(within, height)


def _kernel(
    operands: Operands, outputs: Any, scratch: Any, *, jobs: _Jobs, transposed: bool, finish: Finish
) -> None:
    (x, w, groups, filled), (out, further), (ring, staging, cast) = operands, outputs, scratch
    (workers, _, columns), (_, rows, depth) = staging.shape, ring.buffers["x"].shape
    steps = x.shape[2] // depth
    all_steps = jobs.among(filled[0]) * steps
    top = 0 * all_steps  # Traced, since a tile may reach past its rows. It reads zeros there.

    def sources(step: Array) -> Source:
        nth = _div(step, steps)
        tile, across = jobs.place(nth)
        summed, kept = span(step - nth * steps, depth), span(across, workers * columns)
        part = (kept, summed) if transposed else (summed, kept)
        return {"x": x.at[tile, span(top, rows), summed], "w": w.at[groups[tile], *part]}.get

    def compute(worker: Array, ring: Ring) -> None:
        own = (span(worker, columns),) if transposed else (slice(None), span(worker, columns))

        def add(step: Array, sums: Array) -> Array:
            tiles = ring.wait(step)
            weights, is_cast = tiles["w"].at[own], cast is not None
            if is_cast:
                cast[worker] = read(weights, any_layout(weights)).astype(cast.dtype)
                weights = cast.at[worker]
            sums = _tiles.matmul(
                tiles["x"], weights, add_to=sums, transpose_b=transposed, only_copied=not is_cast
            )
            ring.release(step)
            return sums

        @pl.loop(0, jobs.among(jobs.tiles))
        def _(nth: Array) -> None:
            end = jnp.minimum((nth + 1) * steps, all_steps)  # Empty bands only store their zeros.
            sums = _tiles.fold(nth * steps, end, add, _tiles.full((rows, columns), 0.0))
            tile, across = jobs.place(nth)
            part = across * workers + worker
            sums = finish(sums, further, tile, part)
            for i in range(rows // ROWS):
                place = out.at[tile, span(top + i, ROWS), span(part, columns)]
                _tiles.start_store(sums[i * ROWS : (i + 1) * ROWS], staging.at[worker], place)

        _tiles.wait_for_stores()

    _tiles.stream(workers, [ring], all_steps, sources, compute)


def _div(a: Array | int, b: Array | int) -> Array:
    """Neither is negative, so this can spare the corrections that `//` makes."""
    return lax.div(jnp.int32(a), jnp.int32(b))
