"""A head's logits, which leave the registers only as exponentials between 0 and 1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._padding import pad
from brojax.pallas.products._limits import DEPTH, MOST_ROWS, wide
from brojax.pallas.products._stream import Operands, multiply


@functools.partial(jax.jit, static_argnames="transposed")
def exponentiated_logits(
    x: Float[Array, "T C"],
    w: Float[Array, "C V"] | Float[Array, "V C"],
    *,
    transposed: bool,
) -> tuple[Float[Array, "T parts columns"], Float[Array, "T parts"], Float[Array, "T parts"]]:
    """For each part of the vocabulary: `exp(logits - top)`, that top logit, and their sum.

    The sums are taken before rounding. Where the last part reaches past V, it holds zeros.
    """
    tiling = wide("loss_logits", w.dtype)
    rows, words, columns = len(x), w.shape[1 - transposed], tiling.columns
    parts = pl.cdiv(words, columns)
    x, w = (
        pad(x, {0: MOST_ROWS, 1: DEPTH}),
        pad(w, {int(transposed): DEPTH, 1 - transposed: columns}),
    )
    x, w = x.reshape(-1, MOST_ROWS, x.shape[1]), w[None]

    def finish(logits: Array, outputs: Any, tile: Array, part: Array) -> Array:
        if words % columns:
            is_word = _tiles.iota(logits.shape, 1) < words - part * columns
            logits = jnp.where(is_word, logits, -jnp.inf)
        top = logits.max(axis=1)
        weights = jnp.exp(logits - _tiles.per_row(top, logits.shape))

        @pl.when(part < parts)
        def _() -> None:
            for ref, vector in zip(outputs, (top, weights.sum(axis=1)), strict=True):
                ref[part, tile] = vector

        return weights

    weights, vectors = multiply(
        Operands(x, w, jnp.zeros(len(x), jnp.int32), jnp.full(1, len(x), jnp.int32)),
        tiling,
        name="loss_logits",
        transposed=transposed,
        finish=finish,
        further=[jax.ShapeDtypeStruct((parts, len(x), MOST_ROWS), jnp.float32)] * 2,
    )
    tops, sums = (vector.reshape(parts, -1).T[:rows] for vector in vectors)
    return weights.reshape(-1, parts, columns)[:rows], tops, sums
