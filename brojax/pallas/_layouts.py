"""How tiles lie in registers and in shared memory, on every card.

A register tile is [64·m, 8·n], in the layout of a product's sums. A vector has one entry for each
row of a tile or one for each column, and cannot change from one kind to the other.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

Ref = Any
Source = Callable[[str], Ref]  # Where in global memory each named buffer's tile lies.

TILE = plgpu.Layout.WGMMA
PER_ROW = TILE.reduce(1)
PER_COLUMN = TILE.reduce(0)


def swizzle_of(row_bytes: int) -> int:
    return next(n for n in (128, 64, 32) if row_bytes % n == 0)


def tiled(*shape: int, dtype: DTypeLike) -> Any:
    """Shared memory whose last two axes a product can read."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = swizzle_of(shape[-1] * itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    transforms = (tiling, plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def any_layout(ref: Ref) -> Any:
    """For a tile that only passes through the registers, and may have as few as 32 rows."""
    return TILE if ref.shape[0] % 64 == 0 else plgpu.Layout.MMA_ACC(jnp.float16, m_warps=2)


def whole(ref: Ref) -> Ref:
    """The buffer or array of which this may be a view."""
    return ref if isinstance(ref, jax.Ref) else ref.ref


def is_shared(ref: Ref) -> bool:
    return jax.typeof(whole(ref)).memory_space == plgpu.SMEM


def unhoisted(index: jax.Array | int) -> jax.Array:
    """An index whose addresses are worked out here, each time round a loop.

    The compiler would otherwise work out every product's addresses ahead of the loop, and spill.
    """
    return lax.optimization_barrier(jnp.int32(index))
