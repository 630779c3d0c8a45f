"""Cuts the scores, `[B, H, T, S]`, into tiles that the XLA path holds one at a time."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from brojax._attention_spec import Band
from brojax._target import target
from brojax.ops._vjp import is_autodiff

# Scores and keys of one tile: few enough to stay in cache, and enough to keep the cores busy.
_CPU_TILE_ELEMENTS = 2**20
_ACCELERATOR_TILE_ELEMENTS = 2**26  # At most 256 MB for each float32 array of a tile.
_MOST_KEYS_IN_DOUBT = 8192
_LAUNCH_ELEMENTS = 2**23  # An estimate of the scores that would take as long as a tile's launches.


class TileShape(NamedTuple):
    """`batch` and `key_heads` divide their axes. The last tile of queries or keys may overlap."""

    batch: int
    key_heads: int
    queries: int
    keys: int


def suits_a_fixed_walk(q_shape: tuple[int, ...], k_shape: tuple[int, ...], band: Band) -> bool:
    """On an accelerator, unless it might walk many short sequences as one long one."""
    if _needs_plain_tiles(q_shape, k_shape):
        return False
    queries, keys = q_shape[1], k_shape[1]
    is_bounded = queries <= 16 or band.extent(queries // 2, 1, keys) <= _MOST_KEYS_IN_DOUBT
    return not target().is_cpu and (band.is_tight or is_bounded)


def _needs_plain_tiles(q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> bool:
    """JAX's own gradient of a tile has the size of the whole; a symbolic size cannot be cut."""
    return is_autodiff() or any(map(jax.export.is_symbolic_dim, (*q_shape, *k_shape)))


def tile_shape(
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    span: int | None,
    mask_shape: tuple[int, ...] | None = None,
) -> TileShape:
    """For a walk that follows the bounds. `span` is about how many keys a query sees, or None."""
    batch, queries, heads, head_size = q_shape
    _, keys, key_heads, _ = k_shape
    if not target().is_cpu or _needs_plain_tiles(q_shape, k_shape):
        side = 256 if target().is_cpu else 512
        return TileShape(batch, key_heads, _even_part(queries, side), _even_part(keys, side))
    # A few queries are a decoding step, which should read little beyond the cache's filled part.
    side = min(max(span or keys, 64), 256 if queries > 16 and not mask_shape else 128)
    # A tile is skipped only if it is hidden in all its rows and heads.
    rows_differ, heads_differ = (n > 1 and keys > 4 * side for n in (mask_shape or (1, 1))[:2])
    queries, keys = _even_part(queries, side), _even_part(keys, side)
    room = _CPU_TILE_ELEMENTS // ((heads // key_heads * queries + head_size) * keys)
    key_heads = _largest_divisor(key_heads, 1 if heads_differ else room)
    # A loop over a batch that is split between devices would gather it on each of them.
    if target().devices == 1:
        batch = _largest_divisor(batch, 1 if rows_differ else room // key_heads)
        # All rows of a tile are read as far as its longest. Below four, the loop costs more.
        if queries == 1 and (few := _largest_divisor(batch, 8)) >= 4:
            batch = few
    return TileShape(batch, key_heads, queries, keys)


def large_tile_shape(q_shape: tuple[int, ...], k_shape: tuple[int, ...], band: Band) -> TileShape:
    """For a fixed walk: the cheapest that fits, by its launches and by the scores that it makes."""
    batch, queries, heads, head_size = q_shape
    _, keys, key_heads, _ = k_shape

    def elements(height: int, width: int) -> int:
        rows = heads // key_heads * height
        return rows * width + (rows + width) * head_size

    def cost(shape: TileShape) -> tuple[int, int]:
        size = shape.batch * shape.key_heads * elements(shape.queries, shape.keys)
        count = batch // shape.batch * key_heads // shape.key_heads
        count *= sum(_key_steps(shape, queries, keys, band))
        return max(size, _ACCELERATOR_TILE_ELEMENTS), count * (size + _LAUNCH_ELEMENTS)

    # Outside `shard_map` the batch may be split between devices, and a loop would gather it.
    is_local = target().devices == 1 or jax.sharding.get_abstract_mesh().manual_axes
    fewest, shapes = 1 if is_local else batch, []
    for height in {_even_part(queries, 2**n) for n in range(7, 13)}:
        extents = keys, max(band.extent(queries // 2, height, keys), 1)
        for width in {_even_part(extent, 2**n) for extent in extents for n in range(7, 21)}:
            room = _ACCELERATOR_TILE_ELEMENTS // (fewest * elements(height, width))
            together = _largest_divisor(key_heads, room)
            most = fewest * _largest_divisor(batch // fewest, room // together)
            shapes += [TileShape(n, together, height, width) for n in (fewest, most)]
    return min(sorted(set(shapes)), key=cost)


def visits(shape: TileShape, queries: int, keys: int, band: Band) -> list[tuple[int, int]]:
    """Each tile of queries, with each step through as many keys as it might see."""
    counts = _key_steps(shape, queries, keys, band)
    return [(t, n) for t, count in enumerate(counts) for n in range(count)]


def _key_steps(shape: TileShape, queries: int, keys: int, band: Band) -> list[int]:
    if band.start is None and shape.batch > 1:
        band = Band()  # Each row's band may lie elsewhere.
    starts = (min(t, queries - shape.queries) for t in range(0, queries, shape.queries))
    return [max(math.ceil(band.extent(t, shape.queries, keys) / shape.keys), 1) for t in starts]


def _even_part(size: int, at_most: int) -> int:
    """Parts of about one size overlap least. Multiples of 16 fill whole vector registers."""
    if jax.export.is_symbolic_dim(size):
        return jax.core.min_dim(size, at_most)
    parts = math.ceil(size / at_most)
    return min(16 * math.ceil(size / parts / 16), size)


def _largest_divisor(size: int, at_most: int) -> int:
    return next(n for n in range(max(min(size, at_most), 1), 0, -1) if size % n == 0)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A `(start, size)` for some named axes. Other axes, and those of size one, are taken whole.

    The start of "B", which always comes first, may instead list the rows.
    """

    ranges: dict[str, tuple[Any, int]]

    def along(self, **ranges: tuple[Any, int]) -> "Tile":
        return Tile(self.ranges | ranges)

    def indices(self, axis: str) -> Array:
        start, size = self.ranges[axis]
        return start + jnp.arange(size, dtype=jnp.int32)

    def read(self, x: Array, axes: str) -> Array:
        starts, sizes = self._locate(x, axes)
        if jnp.ndim(rows := starts[0]):
            return jax.vmap(lambda row: self.along(B=(row, 1)).read(x, axes)[0])(rows)
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def write(self, x: Array, axes: str, part: Array) -> Array:
        starts, _ = self._locate(x, axes)
        if jnp.ndim(rows := starts[0]):
            return x.at[rows].set(self.write(x[rows], axes, part), unique_indices=True)
        return lax.dynamic_update_slice(
            x, part.astype(x.dtype), starts, allow_negative_indices=False
        )

    def add(self, x: Array, axes: str, part: Array) -> Array:
        return self.write(x, axes, self.read(x, axes) + part)

    def _locate(self, x: Array, axes: str) -> tuple[list[Any], list[int]]:
        starts, sizes = [], []
        for axis, whole in zip(axes.split(), x.shape, strict=True):
            start, size = self.ranges.get(axis, (0, whole))
            is_whole = whole in (1, size)
            starts.append(jnp.int32(0) if is_whole else start)
            sizes.append(whole if is_whole else size)
        return starts, sizes
