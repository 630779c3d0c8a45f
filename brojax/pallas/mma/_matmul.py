"""Products by `mma`, from registers. `_tiles` says what each function has to do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas._layouts import TILE, Ref
from brojax.pallas._registers import in_layout, read

# A `TILE` whose sums are not in pairs. On Blackwell, ptxas copies every pair that a loop carries.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)


def start(
    a: jax.Array | Ref, b: Ref, add_to: jax.Array | None, transpose_a: bool, transpose_b: bool
) -> jax.Array:
    left, right = plgpu.Layout.MMA_LHS(b.dtype), plgpu.Layout.MMA_RHS(b.dtype)
    a = _relabel(a, left) if isinstance(a, jax.Array) else read(a, left, transposed=transpose_a)
    b = read(b, right, transposed=transpose_b)
    if add_to is None:
        add_to = plgpu.layout_cast(jnp.zeros((a.shape[0], b.shape[1]), jnp.float32), TILE)
    return carried(plgpu.mma(add_to, a, b))


def finish(sums: Any, leaving: int) -> Any:
    return jax.tree.map(lambda x: plgpu.layout_cast(x, TILE), sums)


def carried(sums: jax.Array) -> jax.Array:
    return plgpu.layout_cast(sums, _UNPAIRED)


def _relabel(tile: jax.Array, layout: Any) -> jax.Array:
    """A tile of sums and a left operand have each entry in the same register of the same thread."""

    @plgpu.inline_mgpu(
        arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    )
    def relabel(_: Any, x: Any) -> Any:
        return in_layout(x.registers, layout, x.shape)

    return relabel(tile)
