"""Convolutions over one, two and three axes, plain and transposed.

x is `[..., *size, C_in]` and w is `[*taps, C_in/groups, C_out]`. The kernel is not flipped. A
spatial option is one int, or one for each axis. Each backward saves x.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax.ops._checks import Checks, PerAxis
from brojax.ops._correlation import (
    Geometry,
    Padding,
    correlate,
    input_gradient,
    kernel_gradient,
    span,
)
from brojax.ops._vjp import define_op, sum_to_shape

Bias = Float[Array, " out"] | None

_AXES = {1: ("T", "K"), 2: ("H W", "kH kW"), 3: ("T H W", "kT kH kW")}


def conv1d(
    x: Float[Array, "*batch T in"],
    w: Float[Array, "K in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Float[Array, "*batch To out"]:
    """`conv2d` over one axis."""
    check = Checks("conv1d")
    return convolve(check, x, w, b, stride, _both_sides(check, padding, 1), dilation, groups)


def conv2d(
    x: Float[Array, "*batch H W in"],
    w: Float[Array, "kH kW in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Float[Array, "*batch Ho Wo out"]:
    """The cross-correlation of x with w, after `padding` zeros on both sides, plus b.

    An axis of n inputs and k taps gives `(n + 2·padding − dilation·(k − 1) − 1) // stride + 1`
    outputs. Output channel c reads input group `c // (C_out/groups)`.
    """
    check = Checks("conv2d")
    return convolve(check, x, w, b, stride, _both_sides(check, padding, 2), dilation, groups)


def conv3d(
    x: Float[Array, "*batch T H W in"],
    w: Float[Array, "kT kH kW in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Float[Array, "*batch To Ho Wo out"]:
    """`conv2d` over three axes."""
    check = Checks("conv3d")
    return convolve(check, x, w, b, stride, _both_sides(check, padding, 3), dilation, groups)


def conv_transpose1d(
    x: Float[Array, "*batch T in"],
    w: Float[Array, "K in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Float[Array, "*batch To out"]:
    """Input i adds `x[i] @ w[k]` to output `i·stride − padding + k·dilation`, as in PyTorch.

    n inputs give `(n − 1)·stride − 2·padding + dilation·(K − 1) + output_padding + 1` outputs.
    """
    check = Checks("conv_transpose1d")
    crop = _both_sides(check, padding, 1)
    return convolve_transposed(check, x, w, b, stride, crop, output_padding, dilation, groups)


def conv_transpose2d(
    x: Float[Array, "*batch H W in"],
    w: Float[Array, "kH kW in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Float[Array, "*batch Ho Wo out"]:
    """`conv_transpose1d` over two axes."""
    check = Checks("conv_transpose2d")
    crop = _both_sides(check, padding, 2)
    return convolve_transposed(check, x, w, b, stride, crop, output_padding, dilation, groups)


def convolve(
    check: Checks,
    x: Array,
    w: Array,
    b: Bias,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
) -> Array:
    """A convolution with a pair of paddings for each of its axes."""
    geometry = check_convolution(check, x, w, b, stride, padding, dilation, groups)
    return _apply(check, x, w, b, geometry)


def convolve_transposed(
    check: Checks,
    x: Array,
    w: Array,
    b: Bias,
    stride: PerAxis,
    crop: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
) -> Array:
    """A convolution, with the taps reversed, of the inputs spread `stride` apart."""
    plain = check_convolution(check, x, w, b, stride, crop, dilation, groups)
    extras = check.per_axis("output_padding", output_padding, len(crop), lowest=0)
    limits = tuple(map(max, plain.stride, plain.dilation))
    fits = all(extra < limit for extra, limit in zip(extras, limits, strict=True))
    check.require(fits, "output_padding", f"is {output_padding}", f"to be below {limits}")
    axes = zip(map(span, w.shape[:-2], plain.dilation), crop, extras, strict=True)
    padding = tuple((k - 1 - low, k - 1 - high + extra) for k, (low, high), extra in axes)
    geometry = plain._replace(stride=plain.spacing, spacing=plain.stride, padding=padding)
    return _apply(check, x, jnp.flip(w, range(len(crop))), b, geometry)


def check_convolution(
    check: Checks,
    x: Array,
    w: Array,
    b: Bias,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
) -> Geometry:
    rank = len(padding)
    size, taps = _AXES[rank]
    check.floats("x", x, f"... {size} in")
    check.divides("groups", groups, x.shape[-1], "input channels")
    check.sizes["in/groups"] = x.shape[-1] // groups
    check.floats("w", w, f"{taps} in/groups out")
    check.require(all(w.shape[:-2]), "w", f"has shape {list(w.shape)}", "at least one tap")
    check.divides("groups", groups, w.shape[-1], "output channels")
    check.floats("b", b, "out")
    strides = check.per_axis("stride", stride, rank, lowest=1)
    dilations = check.per_axis("dilation", dilation, rank, lowest=1)
    return Geometry(strides, padding, dilations, (1,) * rank, groups)


def merge_batch(x: Array, kept: int) -> Array:
    """Make one axis of all but the last `kept`."""
    return x.reshape(math.prod(x.shape[:-kept]), *x.shape[-kept:])


def _both_sides(check: Checks, padding: PerAxis, rank: int) -> Padding:
    return tuple((n, n) for n in check.per_axis("padding", padding, rank, lowest=0))


def _apply(check: Checks, x: Array, w: Array, b: Bias, geometry: Geometry) -> Array:
    size = x.shape[1 - w.ndim : -1]
    outputs = geometry.output_size(size, w.shape[:-2])
    got = f"has size {list(size)}, which gives {list(outputs)} outputs"
    check.require(min(outputs) >= 1, "x", got, "to give at least one on each axis")
    return _convolution(x, w, b, geometry=geometry)


def _convolution_forward(x: Array, w: Array, b: Bias, *, geometry: Geometry) -> tuple[Array, tuple]:
    kept = w.ndim - 1
    y = correlate(merge_batch(x, kept), w.astype(x.dtype), geometry)
    y = (y if b is None else y + b).astype(x.dtype)
    return y.reshape(x.shape[:-kept] + y.shape[1:]), (x, w)


def _convolution_backward(saved: tuple, g: Array, *, geometry: Geometry) -> tuple[Array, ...]:
    x, w = saved
    images, g = merge_batch(x, w.ndim - 1), merge_batch(g, w.ndim - 1)
    dx = input_gradient(g, w.astype(g.dtype), images.shape[1:-1], geometry)
    dw = kernel_gradient(images, g, w.shape, geometry)
    return dx.reshape(x.shape), dw, sum_to_shape(g, w.shape[-1:])


_convolution = define_op(_convolution_forward, _convolution_backward)
