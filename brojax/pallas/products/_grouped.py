"""Each tile of rows times its group's matrix, which is read where it lies."""

import functools

import jax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from brojax.pallas._cards import kernel_card
from brojax.pallas._padding import pad
from brojax.pallas.products._limits import DEPTH, NARROW, wide
from brojax.pallas.products._stream import Operands, multiply


@functools.partial(jax.jit, static_argnames="transposed")
def grouped_product(
    x: Float[Array, "tiles rows K"],
    w: Float[Array, "G K N"] | Float[Array, "G N K"],
    groups: Int[Array, " tiles"],
    filled: Int[Array, ""],
    *,
    transposed: bool,
) -> Float[Array, "tiles rows N"]:
    """`x[i] @ w[groups[i]]`. The tiles after the first `filled` hold zeros."""
    (tiles, rows, _), width = x.shape, w.shape[2 - transposed]
    tiling = wide("grouped_product", w.dtype)
    if tiles * pl.cdiv(width, tiling.workers * tiling.columns) < kernel_card().multiprocessors:
        tiling = NARROW
    x, w = pad(x, {1: 8, 2: DEPTH}), pad(w, {1: DEPTH, 2: DEPTH})
    operands = Operands(x, w, groups, filled[None])
    out, _ = multiply(operands, tiling, name="grouped_product", transposed=transposed)
    return out[:, :rows, :width]
