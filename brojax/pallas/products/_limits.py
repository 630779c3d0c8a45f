"""The sizes that the kernels work in, and the calls that they cannot serve."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from brojax.pallas._cards import instructions, kernel_card
from brojax.pallas._tile_table import tile_of

ROWS = 64  # Of a product.
MOST_ROWS = 128  # A worker sums this many rows of its columns, in 128 of its registers.
DEPTH = 64  # The most of one step along the summed axis: 128 bytes, which is the widest swizzle.
BAND = 16  # Tiles of rows that run side by side, and so share each read of a weight.


class Tiling(NamedTuple):
    workers: int  # They share the rows, and each has columns of its own.
    columns: int
    slots: int
    resident: int  # Blocks on one multiprocessor.

    @property
    def depth(self) -> int:
        """Half leaves the smaller cards room for several slots, and costs an `mma` nothing."""
        return DEPTH if instructions().overlaps else DEPTH // 2


NARROW = Tiling(workers=1, columns=64, slots=8, resident=2)  # So that few tokens fill the card.


def wide(kernel: str, weights: DTypeLike) -> Tiling:
    """Float32 weights, or their gradients, leave the smaller cards room for half the columns."""
    columns, slots, _ = tile_of(kernel)
    is_cramped = weights == jnp.float32 and kernel_card().shared_memory < 128 * 1024
    return Tiling(2, min(columns, 64) if is_cramped else columns, slots, resident=1)


def rows_of_a_tile(run: float) -> int:
    """Such that the fewest tiles hold a run of this length. TMA copies rows in eights."""
    return 8 * math.ceil(run / math.ceil(run / MOST_ROWS) / 8)


def obstacle(x: jax.Array, w: jax.Array) -> str | None:
    """Why the kernels cannot multiply these, or None if they can."""
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, and x is {x.dtype}"
    if w.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"takes weights in bfloat16, float16 or float32, and w is {w.dtype}"
    if 0 in (*x.shape, *w.shape):
        return f"takes no empty operand, and x is {x.shape} and w is {w.shape}"
    return None
