"""Quantised latents, with straight-through gradients, and int8 weights."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int8

from brojax.ops._checks import Checks
from brojax.ops._dense import project
from brojax.ops._vjp import define_op, sum_to_shape, widen


def vq_encode(
    x: Float[Array, "*batch D"], codebook: Float[Array, "K D"]
) -> tuple[Float[Array, "*batch D"], Int[Array, "*batch"]]:
    """The nearest codeword and its index, the lower one in a tie.

    The gradient passes straight through to x, and none reaches the codebook.
    """
    check = Checks("vq_encode")
    check.floats("x", x, "... D")
    check.floats("codebook", codebook, "K D")
    check.require(len(codebook), "codebook", "is empty", "at least one codeword")
    return _vq(x, codebook)


def _vq_forward(x: Array, codebook: Array) -> tuple[tuple[Array, Array], None]:
    # ‖x − c‖² is ranked by ‖c‖² − 2x·c, which cancels far from the origin: so move the origin.
    origin = widen(codebook[0])
    words = codebook - origin
    products = jnp.matmul(x - origin, words.T, precision="highest")
    index = lax.argmin((words * words).sum(-1) - 2 * products, x.ndim - 1, jnp.int32)
    return (codebook[index].astype(x.dtype), index), None


_vq = define_op(_vq_forward, lambda _, g: (g[0], None))


def fsq_quantize(
    x: Float[Array, "*batch C"], *, levels: Sequence[int]
) -> tuple[Float[Array, "*batch C"], Int[Array, "*batch"]]:
    """Round channel c to one of `levels[c]` even steps from −1 to 1, and number the result.

    Halves round up, and the first channel is the lowest digit of the index. The gradient passes
    straight through, also where x is clipped.
    """
    check = Checks("fsq_quantize")
    check.floats("x", x, "... C")
    levels = check.per_axis("levels", levels, x.shape[-1], lowest=2)
    codes = math.prod(levels)
    check.require(codes <= 2**31, "levels", f"gives {codes} codes", "to fit an int32 index")
    return _fsq(x, levels=levels)


def _fsq_forward(x: Array, *, levels: tuple[int, ...]) -> tuple[tuple[Array, Array], None]:
    half = (np.float32(levels) - 1) / 2
    digits = jnp.floor((widen(x).clip(-1, 1) + 1) * half + 0.5)
    places = np.cumprod((1, *levels))[:-1].astype(np.int32)
    index = (digits.astype(jnp.int32) * places).sum(-1, dtype=jnp.int32)
    return (((digits - half) / half).astype(x.dtype), index), None


_fsq = define_op(_fsq_forward, lambda _, g, levels: (g[0],))


def quantize_int8(
    w: Float[Array, "*rows out"],
) -> tuple[Int8[Array, "*rows out"], Float[Array, " out"]]:
    """`(q, scale)` with `q·scale ≈ w`. Each output channel's largest entry becomes ±127."""
    Checks("quantize_int8").floats("w", w, "... out")
    w = lax.stop_gradient(widen(w))
    scale = jnp.abs(w).max(range(w.ndim - 1), initial=0) / 127
    q = jnp.round(w / jnp.where(scale == 0, 1, scale))
    return q.clip(-127, 127).astype(jnp.int8), scale


def int8_linear(
    x: Float[Array, "*batch in"],
    q: Int8[Array, "in out"],
    scale: Float[Array, " out"],
    b: Float[Array, " out"] | None = None,
) -> Float[Array, "*batch out"]:
    """`linear(x, q·scale, b)`, with gradients for x and b. The backward saves q and scale."""
    check = Checks("int8_linear")
    check.floats("x", x, "... in")
    check.integers("q", q, "in out")
    check.require(q.dtype == jnp.int8, "q", f"is {q.dtype}", "to be int8")
    check.floats("scale", scale, "out")
    check.floats("b", b, "out")
    return _int8_linear(x, q, scale, b)


def _int8_forward(x: Array, q: Array, scale: Array, b: Array | None) -> tuple[Array, tuple]:
    y = project(x, q) * scale
    return (y if b is None else y + b).astype(x.dtype), (q, scale)


def _int8_backward(saved: tuple, g: Array) -> tuple[Array, None, None, Array]:
    q, scale = saved
    return project(g, (q * widen(scale)).T), None, None, sum_to_shape(g, scale.shape)


_int8_linear = define_op(_int8_forward, _int8_backward)
