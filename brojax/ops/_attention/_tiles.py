"""Cuts the scores, `[B, H, T, S]`, into tiles that the XLA path holds one at a time."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from brojax._target import target

# Scores and keys of one tile: few enough to stay in cache, and enough to keep the cores busy.
_CPU_TILE_ELEMENTS = 2**20


class TileShape(NamedTuple):
    """`batch` and `key_heads` divide their axes. The last tile of queries or keys may overlap."""

    batch: int
    key_heads: int
    queries: int
    keys: int


def tile_shape(q_shape: tuple[int, ...], k_shape: tuple[int, ...], span: int | None) -> TileShape:
    """`span` is about how many keys a query sees, or None for all. Wider tiles would waste work."""
    batch, queries, heads, head_size = q_shape
    _, keys, key_heads, _ = k_shape
    if not target().is_cpu:
        side = min(max(span or keys, 128), 512)
        return TileShape(batch, key_heads, _even_part(queries, side), _even_part(keys, side))
    # A few queries are a decoding step, which should read little beyond the cache's filled part.
    side = min(max(span or keys, 64), 256 if queries > 16 else 128)
    queries, keys = _even_part(queries, side), _even_part(keys, side)
    room = _CPU_TILE_ELEMENTS // ((heads // key_heads * queries + head_size) * keys)
    key_heads = _largest_divisor(key_heads, room)
    # A loop over a batch that is split between devices would gather it on each of them.
    if target().devices == 1:
        batch = _largest_divisor(batch, room // key_heads)
    return TileShape(batch, key_heads, queries, keys)


def _even_part(size: int, at_most: int) -> int:
    """Parts of about one size overlap least. Multiples of 16 fill whole vector registers."""
    parts = math.ceil(size / at_most)
    return min(16 * math.ceil(size / parts / 16), size)


def _largest_divisor(size: int, at_most: int) -> int:
    return next(n for n in range(max(min(size, at_most), 1), 0, -1) if size % n == 0)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A `(start, size)` for some named axes. Other axes, and those of size one, are taken whole."""

    ranges: dict[str, tuple[Any, int]]

    def along(self, **ranges: tuple[Any, int]) -> "Tile":
        return Tile(self.ranges | ranges)

    def indices(self, axis: str) -> Array:
        start, size = self.ranges[axis]
        return start + jnp.arange(size, dtype=jnp.int32)

    def read(self, x: Array, axes: str) -> Array:
        return lax.dynamic_slice(x, *self._locate(x, axes), allow_negative_indices=False)

    def write(self, x: Array, axes: str, part: Array) -> Array:
        starts, _ = self._locate(x, axes)
        return lax.dynamic_update_slice(
            x, part.astype(x.dtype), starts, allow_negative_indices=False
        )

    def add(self, x: Array, axes: str, part: Array) -> Array:
        return self.write(x, axes, self.read(x, axes) + part)

    def _locate(self, x: Array, axes: str) -> tuple[list[Any], list[int]]:
        starts, sizes = [], []
        for axis, whole in zip(axes.split(), x.shape, strict=True):
            start, size = self.ranges.get(axis, (0, whole))
            starts.append(start if size < whole else jnp.int32(0))
            sizes.append(min(size, whole))
        return starts, sizes
