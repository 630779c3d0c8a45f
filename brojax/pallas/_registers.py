"""Moves tiles between the registers and memory, whether that is shared or global."""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from brojax._compat import read_only_ref
from brojax.pallas._cards import MMA, instructions
from brojax.pallas._layouts import TILE, Ref, is_shared


def read(ref: Ref, layout: Any = TILE, *, transposed: bool = False) -> jax.Array:
    view = ref.transpose((1, 0)) if transposed else ref
    # A register holds two neighbours, which Mosaic reads from global memory only as one word.
    are_adjacent = (layout == plgpu.Layout.MMA_RHS(ref.dtype)) == transposed
    if is_shared(ref) or are_adjacent:
        return plgpu.load(view, layout=layout, optimized=is_shared(ref))
    result = plgpu.ShapeDtypeStruct(view.shape, ref.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(read_only_ref(),), return_type=result)
    def one_by_one(_: Any, ref: Any) -> Any:
        registers, ours = [], layout.to_mgpu()
        for index in ours.thread_idxs(view.shape):
            row, column = index[::-1] if transposed else index
            pair = [
                memref.load(ref, (at, column)) for at in (row, arith.addi(row, mgpu.c(1, row.type)))
            ]
            registers.append(vector.from_elements(ir.VectorType.get((2,), pair[0].type), pair))
        return in_layout(registers, layout, view.shape)

    return one_by_one(ref)


def in_layout(registers: Any, layout: Any, shape: tuple[int, ...]) -> Any:
    """For inline Mosaic code: the tile that a thread's registers hold, in their order."""
    registers = np.array(registers, object).reshape(layout.to_mgpu().registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)


def write(ref: Ref, tile: jax.Array, *, transposed: bool = False) -> None:
    """No barrier surrounds a write to global memory: only the same thread may read it back."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE))
    def directly(_: Any, ref: Any, tile: Any) -> None:
        tile.store_untiled(ref, optimized=False)

    tile = tile.astype(ref.dtype)
    if transposed and instructions() == MMA:  # Before Hopper, no store can transpose.
        tile = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)
    view = ref.transpose((1, 0)) if transposed else ref
    if is_shared(ref):
        view[...] = tile
    else:
        directly(view, tile)
