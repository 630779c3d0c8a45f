"""Normalisations. Statistics are taken in float32, and the result has the dtype of x."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.ops import _cpu
from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, sum_to_shape, widen
from brojax.sharding import on_auto_axes

Channels = Float[Array, " C"]
# The norms differ only in which entries share their statistics.
Mean = Callable[[Array], Array]


def _mean(x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """0 over an empty axis, where `jnp.mean` gives NaN."""
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _batch_mean(x: Array) -> Array:
    return _mean(x, tuple(range(x.ndim - 1))).reshape(x.shape[-1])


def _group_mean(x: Array, groups: int) -> Array:
    # Pixels first, so that x keeps its layout and only the small result is regrouped.
    per_channel = _mean(x, (-3, -2))
    grouped = per_channel.reshape(*per_channel.shape[:-1], groups, x.shape[-1] // groups)
    return jnp.broadcast_to(_mean(grouped), grouped.shape).reshape(per_channel.shape)


def _moments(x: Array, mean_of: Mean) -> tuple[Array, Array]:
    """The variance is taken about the mean, since `mean(x²) − mean(x)²` cancels."""
    mean = mean_of(widen(x))
    return mean, mean_of(jnp.square(x - mean))


def _standardize(x: Array, mean_of: Mean, eps: float) -> tuple[Array, Array]:
    """x̂ and r."""
    mean, var = _moments(x, mean_of)
    r = lax.rsqrt(var + eps)
    return (x - mean) * r, r


def _affine(x_hat: Array, scale: Array | None, bias: Array | None = None) -> Array:
    scaled = x_hat if scale is None else x_hat * scale
    return scaled if bias is None else scaled + bias


def _norm_backward(
    x_hat: Array, r: Array, scale: Array | None, g: Array, mean_of: Mean, *, centered: bool = True
) -> tuple[Array, Array, Array]:
    """dx, dscale and dbias of `x̂·scale + bias`, where `x̂ = (x − mean)·r`."""
    g, channels = widen(g), g.shape[-1:]
    h = _affine(g, scale)
    dx = h - x_hat * mean_of(h * x_hat)
    if centered:
        dx -= mean_of(h)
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
    x_hat, r = _standardize(x, _mean, eps)
    return _affine(x_hat, scale, bias).astype(x.dtype), (x_hat.astype(x.dtype), r, scale)


def _layer_norm_backward(saved: tuple, g: Array, *, eps: float) -> tuple[Array, ...]:
    x_hat, r, scale = saved
    return _norm_backward(x_hat, r, scale, g, _mean)


_layer_norm = define_op(_layer_norm_forward, _layer_norm_backward)


def rms_norm(
    x: Float[Array, "*batch C"], scale: Channels | None, *, eps: float = 1e-6
) -> Float[Array, "*batch C"]:
    """`x/√(mean(x²) + eps)·scale` over the last axis. The backward saves x."""
    _check_norm("rms_norm", x, "... C", eps, scale=scale)
    return _rms_norm(x, scale, eps=eps)


def _inverse_rms(x: Array, eps: float) -> Array:
    # With the mean fused into the result, the next layer's backward could not redo that cheaply.
    return lax.rsqrt(_cpu.stored(_mean(jnp.square(widen(x)))) + eps)


def _rms_norm_forward(x: Array, scale: Array | None, *, eps: float) -> tuple[Array, tuple]:
    return _affine(x * _inverse_rms(x, eps), scale).astype(x.dtype), (x, scale)


def _rms_norm_backward(saved: tuple, g: Array, *, eps: float) -> tuple[Array, ...]:
    x, scale = saved
    # Or XLA reuses the forward's normalised x, and so keeps a second array of this size.
    x, scale, g = lax.optimization_barrier((x, scale, g))
    r = _inverse_rms(x, eps)
    return _norm_backward(x * r, r, scale, g, _mean, centered=False)[:2]


_rms_norm = define_op(_rms_norm_forward, _rms_norm_backward)


def group_norm(
    x: Float[Array, "*batch H W C"],
    scale: Channels | None,
    bias: Channels | None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> Float[Array, "*batch H W C"]:
    """`layer_norm` over all pixels and each run of `C/num_groups` channels of one image.

    The backward saves x, and recomputes the statistics.
    """
    check = _check_norm("group_norm", x, "... H W C", eps, scale=scale, bias=bias)
    check.divides("num_groups", num_groups, x.shape[-1], "channels")
    mean_of = functools.partial(_group_mean, groups=num_groups)
    return _group_norm(x, scale, bias, mean_of=mean_of, eps=eps)


def _group_norm_forward(
    x: Array, scale: Array | None, bias: Array | None, *, mean_of: Mean, eps: float
) -> tuple[Array, tuple]:
    return _affine(_standardize(x, mean_of, eps)[0], scale, bias).astype(x.dtype), (x, scale)


def _group_norm_backward(saved: tuple, g: Array, *, mean_of: Mean, eps: float) -> tuple[Array, ...]:
    x, scale = saved
    return _norm_backward(*_standardize(x, mean_of, eps), scale, g, mean_of)


_group_norm = define_op(_group_norm_forward, _group_norm_backward)


def batch_norm(
    x: Float[Array, "*batch C"],
    scale: Channels | None,
    bias: Channels | None,
    mean: Channels,
    var: Channels,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Float[Array, "*batch C"], Channels, Channels]:
    """Normalise each channel, and return `(y, mean, var)`. The running statistics are constants.

    Training uses the batch's statistics, and moves the running ones a fraction `momentum` towards
    them, with the unbiased variance. Its backward saves x, the batch mean and r. Otherwise the
    running statistics are used, and returned unchanged.
    """
    check = _check_norm("batch_norm", x, "... C", eps, scale=scale, bias=bias, mean=mean, var=var)
    check.require(0 <= momentum <= 1, "momentum", f"is {momentum}", "to be in [0, 1]")
    running, count = lax.stop_gradient((mean, var)), math.prod(x.shape[:-1])

    def with_running(x: Array, scale: Array, bias: Array, mean: Array, var: Array) -> Array:
        return _affine((x - widen(mean)) * lax.rsqrt(widen(var) + eps), scale, bias).astype(x.dtype)

    def update(old: Array, new: Array) -> Array:
        return ((1 - momentum) * widen(old) + momentum * lax.stop_gradient(new)).astype(old.dtype)

    if not (training and count):
        return on_auto_axes(with_running, jnp.asarray(x), scale, bias, *running, like=x), *running
    y, batch_mean, batch_var = _batch_norm(x, scale, bias, eps=eps)
    unbiased = batch_var * (count / max(count - 1, 1))
    return (
        y,
        on_auto_axes(update, running[0], batch_mean, like=mean),
        on_auto_axes(update, running[1], unbiased, like=var),
    )


def _batch_norm_forward(
    x: Array, scale: Array | None, bias: Array | None, *, eps: float
) -> tuple[tuple[Array, ...], tuple]:
    mean, var = _moments(x, _batch_mean)
    r = lax.rsqrt(var + eps)
    return (_affine((x - mean) * r, scale, bias).astype(x.dtype), mean, var), (x, mean, r, scale)


def _batch_norm_backward(saved: tuple, g: tuple[Array, ...], *, eps: float) -> tuple[Array, ...]:
    x, mean, r, scale = saved
    return _norm_backward((x - mean) * r, r, scale, g[0], _batch_mean)


_batch_norm = define_op(_batch_norm_forward, _batch_norm_backward)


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
    if not floored:
        return jnp.sqrt(squares + eps)
    is_short = squares <= eps * eps  # The root is kept away from 0, where its slope is infinite.
    return jnp.where(is_short, eps, jnp.sqrt(jnp.where(is_short, 1, squares)))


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
