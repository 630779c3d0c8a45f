"""Normalisations. Statistics are taken in float32, and the result has the dtype of x."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, sum_to_shape, widen

Axes = tuple[int, ...]
Channels = Float[Array, " C"]


def _mean(x: Array, axes: Axes) -> Array:
    """0 over an empty axis, where `jnp.mean` gives NaN."""
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    """The variance is taken about the mean, since `mean(x²) − mean(x)²` cancels."""
    mean = _mean(widen(x), axes)
    return mean, _mean(jnp.square(x - mean), axes)


def _affine(x_hat: Array, scale: Array | None, bias: Array | None = None) -> Array:
    scaled = x_hat if scale is None else x_hat * scale
    return scaled if bias is None else scaled + bias


def _norm_backward(
    x_hat: Array, r: Array, scale: Array | None, g: Array, axes: Axes, *, centered: bool = True
) -> tuple[Array, Array, Array]:
    """dx, dscale and dbias of `x̂·scale + bias`, where `x̂ = (x − mean)·r` over `axes`."""
    g, channels = widen(g), g.shape[-1:]
    h = _affine(g, scale)
    dx = h - x_hat * _mean(h * x_hat, axes)
    if centered:
        dx -= _mean(h, axes)
    return r * dx, sum_to_shape(g * x_hat, channels), sum_to_shape(g, channels)


def _check_norm(op: str, x: Array, axes: str, eps: float, **per_channel: Array | None) -> Checks:
    check = Checks(op)
    check.floats("x", x, axes)
    for name, operand in per_channel.items():
        check.floats(name, operand, "C")
    check.at_least("eps", eps, 0)
    return check


def layer_norm(
    x: Float[Array, "*batch C"], scale: Channels | None, bias: Channels | None, *, eps: float = 1e-5
) -> Float[Array, "*batch C"]:
    """`x̂·scale + bias`, where `x̂ = (x − mean)·r` and `r = 1/√(var + eps)` over the last axis.

    The backward saves x̂ and r.
    """
    _check_norm("layer_norm", x, "... C", eps, scale=scale, bias=bias)
    return _layer_norm(x, scale, bias, eps=eps)


def _layer_norm_forward(
    x: Array, scale: Array | None, bias: Array | None, *, eps: float
) -> tuple[Array, tuple]:
    mean, var = _moments(x, (-1,))
    r = lax.rsqrt(var + eps)
    x_hat = (x - mean) * r
    return _affine(x_hat, scale, bias).astype(x.dtype), (x_hat.astype(x.dtype), r, scale)


def _layer_norm_backward(saved: tuple, g: Array, *, eps: float) -> tuple[Array, ...]:
    x_hat, r, scale = saved
    return _norm_backward(x_hat, r, scale, g, (-1,))


_layer_norm = define_op(_layer_norm_forward, _layer_norm_backward)


def rms_norm(
    x: Float[Array, "*batch C"], scale: Channels | None, *, eps: float = 1e-6
) -> Float[Array, "*batch C"]:
    """`x/√(mean(x²) + eps)·scale` over the last axis. The backward saves x."""
    _check_norm("rms_norm", x, "... C", eps, scale=scale)
    return _rms_norm(x, scale, eps=eps)


def _inverse_rms(x: Array, eps: float) -> Array:
    return lax.rsqrt(_mean(jnp.square(widen(x)), (-1,)) + eps)


def _rms_norm_forward(x: Array, scale: Array | None, *, eps: float) -> tuple[Array, tuple]:
    return _affine(x * _inverse_rms(x, eps), scale).astype(x.dtype), (x, scale)


def _rms_norm_backward(saved: tuple, g: Array, *, eps: float) -> tuple[Array, ...]:
    x, scale = saved
    r = _inverse_rms(x, eps)
    return _norm_backward(x * r, r, scale, g, (-1,), centered=False)[:2]


_rms_norm = define_op(_rms_norm_forward, _rms_norm_backward)


def l2_norm(x: Float[Array, "*batch D"], *, eps: float = 1e-6) -> Float[Array, "*batch D"]:
    """`x/√(Σx² + eps)` over the last axis. The backward saves x."""
    _check_norm("l2_norm", x, "... D", eps)
    return _l2_norm(x, eps=eps, floored=False)


def l2_normalize(x: Float[Array, "*batch C"], *, eps: float = 1e-12) -> Float[Array, "*batch C"]:
    """`x/max(‖x‖, eps)` over the last axis. The backward saves x."""
    _check_norm("l2_normalize", x, "... C", eps)
    return _l2_norm(x, eps=eps, floored=True)


def _length(x: Array, eps: float, floored: bool) -> Array:
    squares = jnp.square(widen(x)).sum(-1, keepdims=True)
    return jnp.maximum(jnp.sqrt(squares), eps) if floored else jnp.sqrt(squares + eps)


def _l2_norm_forward(x: Array, *, eps: float, floored: bool) -> tuple[Array, Array]:
    return (x * (1 / _length(x, eps, floored))).astype(x.dtype), x


def _l2_norm_backward(x: Array, g: Array, *, eps: float, floored: bool) -> tuple[Array]:
    length = _length(x, eps, floored)
    r = 1 / length
    along_x = r * r * (widen(x) * g).sum(-1, keepdims=True)
    if floored:
        along_x = jnp.where(length > eps, along_x, 0)
    return (r * (g - x * along_x),)


_l2_norm = define_op(_l2_norm_forward, _l2_norm_backward)
