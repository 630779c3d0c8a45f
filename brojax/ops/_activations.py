"""Activations. Each is computed in float32 and returned in the dtype of x."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from brojax.ops._checks import Checks, as_mask
from brojax.ops._vjp import define_op, straight_through, sum_to_shape, widen
from brojax.sharding import on_auto_axes


class _Curve(NamedTuple):
    """A function of one number, and its derivative."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    slope_takes_y: bool = False


def _self_gated(gate: Callable[[Array], Array], gate_slope: Callable[[Array], Array]) -> _Curve:
    """`x·gate(x)`, by the product rule."""
    return _Curve(lambda x: x * gate(x), lambda x: gate(x) + x * gate_slope(x))


def _logistic_slope(x: Array) -> Array:
    s = lax.logistic(x)
    return s * (1 - s)


def _gelu_logit(x: Array) -> Array:
    """`2u`, since `½(1 + tanh u) = σ(2u)`, which keeps its precision in the negative tail."""
    x = x.clip(-100, 100)  # The gate is flat long before this, and a slope of 0·inf is NaN.
    return math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)


def _gelu_gate_slope(x: Array) -> Array:
    square = jnp.square(x.clip(-100, 100))
    return _logistic_slope(_gelu_logit(x)) * math.sqrt(8 / math.pi) * (1 + 0.134145 * square)


# At a tie, JAX gives each side of a `maximum` half of the slope.
_RELU = _Curve(lambda x: jnp.where(x <= 0, 0, x), lambda x: (x > 0).astype(x.dtype))
_TANH = _Curve(jnp.tanh, lambda y: 1 - y * y, slope_takes_y=True)
_SIGMOID = _Curve(lax.logistic, lambda y: y * (1 - y), slope_takes_y=True)
_SILU = _self_gated(lax.logistic, _logistic_slope)
_QUICK_GELU = _self_gated(
    lambda x: lax.logistic(1.702 * x), lambda x: 1.702 * _logistic_slope(1.702 * x)
)
_TANH_GELU = _self_gated(lambda x: lax.logistic(_gelu_logit(x)), _gelu_gate_slope)
_EXACT_GELU = _self_gated(
    lambda x: 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)),
    lambda x: jnp.exp(-0.5 * x * x) * math.sqrt(0.5 / math.pi),
)
_IDENTITY = _Curve(lambda x: x, jnp.ones_like)
_EXPM1 = _Curve(jnp.expm1, jnp.exp)


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`max(x, 0)`, with slope 0 at 0. The backward saves x."""
    return _activate("relu", x, _RELU)


def tanh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The hyperbolic tangent. The backward saves the result."""
    return _activate("tanh", x, _TANH)


def sigmoid(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`σ(x) = 1/(1 + exp(−x))`. The backward saves the result."""
    return _activate("sigmoid", x, _SIGMOID)


def silu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x·σ(x)`. The backward saves x."""
    return _activate("silu", x, _SILU)


def gelu(x: Float[Array, "*shape"], *, approximate: bool = True) -> Float[Array, "*shape"]:
    """`x·Φ(x)`, by default with the tanh approximation of Φ. The backward saves x."""
    return _activate("gelu", x, _TANH_GELU if approximate else _EXACT_GELU)


def quick_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x·σ(1.702x)`. The backward saves x."""
    return _activate("quick_gelu", x, _QUICK_GELU)


def _activate(op: str, x: Array, curve: _Curve) -> Array:
    Checks(op).floats("x", x)
    return _pointwise(x, curve=curve)


def _pointwise_forward(x: Array, *, curve: _Curve) -> tuple[Array, Array]:
    y = curve.value(widen(x)).astype(x.dtype)
    return y, y if curve.slope_takes_y else x


def _pointwise_backward(saved: Array, g: Array, *, curve: _Curve) -> tuple[Array]:
    return (g * curve.slope(widen(saved)),)


_pointwise = define_op(_pointwise_forward, _pointwise_backward)


def leaky_relu(
    x: Float[Array, "*shape"], *, negative_slope: float | Array = 0.01
) -> Float[Array, "*shape"]:
    """x where it is positive, else `negative_slope·x`. The backward saves x."""
    check = Checks("leaky_relu")
    check.floats("x", x)
    check.broadcasts("negative_slope", negative_slope, jnp.shape(x))
    return _leaky(x, widen(negative_slope), leak=_IDENTITY)


def elu(x: Float[Array, "*shape"], *, alpha: float | Array = 1.0) -> Float[Array, "*shape"]:
    """x where it is positive, else `alpha·(exp(x) − 1)`. The backward saves x."""
    check = Checks("elu")
    check.floats("x", x)
    check.broadcasts("alpha", alpha, jnp.shape(x))
    return _leaky(x, widen(alpha), leak=_EXPM1)


def _negative_part(x: Array) -> Array:
    return jnp.where(x > 0, 0, widen(x))


def _leaky_forward(x: Array, gain: Array, *, leak: _Curve) -> tuple[Array, tuple[Array, Array]]:
    return jnp.where(x > 0, x, gain * leak.value(_negative_part(x))).astype(x.dtype), (x, gain)


def _leaky_backward(saved: tuple[Array, Array], g: Array, *, leak: _Curve) -> tuple[Array, Array]:
    x, gain = saved
    negative = _negative_part(x)
    dx = jnp.where(x > 0, g, g * gain * leak.slope(negative))
    return dx, sum_to_shape(g * leak.value(negative), gain.shape)


_leaky = define_op(_leaky_forward, _leaky_backward)


def swiglu(x: Float[Array, "*batch 2*C"]) -> Float[Array, "*batch C"]:
    """`silu(a)·b` for the halves `a, b` of the last axis. The backward saves x."""
    return _gate_halves("swiglu", x, _SILU, _IDENTITY)


def geglu(x: Float[Array, "*batch 2*C"], *, approximate: bool = True) -> Float[Array, "*batch C"]:
    """`a·gelu(b)` for the halves `a, b` of the last axis. The backward saves x."""
    return _gate_halves("geglu", x, _IDENTITY, _TANH_GELU if approximate else _EXACT_GELU)


def _gate_halves(op: str, x: Array, first: _Curve, second: _Curve) -> Array:
    check = Checks(op)
    check.floats("x", x, "... C")
    check.require(x.shape[-1] % 2 == 0, "x", f"has shape {list(x.shape)}", "an even last axis")
    return _glu(x, first=first, second=second)


def _glu_forward(x: Array, *, first: _Curve, second: _Curve) -> tuple[Array, Array]:
    a, b = jnp.split(widen(x), 2, -1)
    return (first.value(a) * second.value(b)).astype(x.dtype), x


def _glu_backward(x: Array, g: Array, *, first: _Curve, second: _Curve) -> tuple[Array]:
    a, b = jnp.split(widen(x), 2, -1)
    da = g * first.slope(a) * second.value(b)
    db = g * first.value(a) * second.slope(b)
    return (jnp.concatenate([da, db], -1),)


_glu = define_op(_glu_forward, _glu_backward)


def snake(
    x: Float[Array, "*batch C"], alpha: Float[Array, " C"], beta: Float[Array, " C"] | None = None
) -> Float[Array, "*batch C"]:
    """`x + sin²(alpha·x)/beta`, where beta defaults to alpha. The backward saves x.

    A beta smaller than 1e-9 in size counts as ±1e-9.
    """
    check = Checks("snake")
    check.floats("x", x, "... C")
    check.floats("alpha", alpha, "C")
    check.floats("beta", beta, "C")
    # Widened first, so that alpha's two gradients are added before they are rounded.
    alpha = widen(alpha)
    return _snake(x, alpha, alpha if beta is None else widen(beta))


def _floored_reciprocal(beta: Array) -> Array:
    floored = jnp.where(beta < 0, -1, 1) * jnp.maximum(jnp.abs(beta), 1e-9)
    return 1 / straight_through(beta, floored)


def _snake_forward(x: Array, alpha: Array, beta: Array) -> tuple[Array, tuple[Array, ...]]:
    y = x + _floored_reciprocal(beta) * jnp.sin(alpha * x) ** 2
    return y.astype(x.dtype), (x, alpha, beta)


def _snake_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, Array, Array]:
    x, alpha, beta = saved
    r = _floored_reciprocal(beta)
    dphase = g * r * jnp.sin(2 * alpha * x)
    dbeta = -r * r * sum_to_shape(g * jnp.sin(alpha * x) ** 2, beta.shape)
    return g + dphase * alpha, sum_to_shape(dphase * x, alpha.shape), dbeta


_snake = define_op(_snake_forward, _snake_backward)


def softmax(
    x: Float[Array, "*batch C"],
    *,
    mask: Shaped[Array, "..."] | None = None,
    temperature: float | Array = 1.0,
) -> Float[Array, "*batch C"]:
    """The softmax of `x/temperature` over the last axis. The backward saves the result.

    Masked entries are 0, and so is a row with nothing kept.
    """
    check = Checks("softmax")
    check.floats("x", x, "... C")
    check.broadcasts("mask", mask, x.shape)
    check.broadcasts("temperature", temperature, x.shape)
    check.values("temperature", temperature, lambda t: t > 0, "to be > 0")
    mask = as_mask(mask)
    if isinstance(temperature, int | float):
        return _softmax(x, mask, temperature=temperature)
    # A temperature that is an array may be learnt, and its gradient needs x.
    tempered = on_auto_axes(lambda x, mask, t: kept(x, mask) / t, x, mask, temperature, like=x)
    return _softmax(tempered, mask, temperature=1).astype(jnp.result_type(x))


def kept(x: Array, mask: Array | None) -> Array:
    """x in float32, with 0 for each masked entry."""
    return widen(x) if mask is None else jnp.where(mask, widen(x), 0)


def shift_to_peak(x: Array, mask: Array | None) -> Array:
    """x in float32, less the largest kept entry of its row. Masked entries become −inf."""
    x = widen(x) if mask is None else jnp.where(mask, widen(x), -jnp.inf)
    peak = lax.stop_gradient(x).max(-1, keepdims=True, initial=-jnp.inf)
    return x - jnp.maximum(peak, jnp.finfo(jnp.float32).min)


def exp_and_total(shifted: Array) -> tuple[Array, Array]:
    """A softmax's numerators and their sum, or 1 for a row that is all masked."""
    weights = jnp.exp(shifted)
    total = weights.sum(-1, keepdims=True)
    return weights, jnp.where(total == 0, 1, total)


def _softmax_forward(x: Array, mask: Array | None, *, temperature: float) -> tuple[Array, tuple]:
    weights, total = exp_and_total(shift_to_peak(x, mask) / temperature)
    p = kept(weights / total, mask).astype(x.dtype)
    return p, (p, mask)


def _softmax_backward(saved: tuple, g: Array, *, temperature: float) -> tuple[Array, None]:
    p, mask = widen(saved[0]), saved[1]
    g = kept(g, mask)  # The cotangent of log(p) is not finite at a masked entry.
    return p * (g - (g * p).sum(-1, keepdims=True)) / temperature, None


_softmax = define_op(_softmax_forward, _softmax_backward)
