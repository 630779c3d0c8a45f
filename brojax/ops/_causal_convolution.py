"""Convolutions over time that read no later sample: whole, packed and streaming."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from brojax.ops._checks import Checks, PerAxis
from brojax.ops._convolution import Bias, check_convolution, convolve, merge_batch
from brojax.ops._correlation import Geometry, correlate, input_gradient, kernel_gradient, tap_views
from brojax.ops._vjp import define_op, sum_to_shape
from brojax.sharding import on_auto_axes


def causal_conv1d(
    x: Float[Array, "*batch T in"],
    w: Float[Array, "K in_per_group out"],
    b: Bias = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int = 1,
    segment_ids: Int[Array, "*batch T"] | None = None,
) -> Float[Array, "*batch To out"]:
    """`conv1d` after `dilation·(K − 1)` zeros, so the last tap meets the current sample.

    With `segment_ids`, each run of equal ids is convolved as if it stood alone. The backward
    saves x.
    """
    check = Checks("causal_conv1d")
    check.floats("x", x, "...batch T in")
    check.floats("w", w, "K in/groups out")
    padding = ((_history(check, w, dilation), 0),)
    check.integers("segment_ids", segment_ids, "...batch T")
    if segment_ids is None or x.shape[-2] == 0:
        return convolve(check, x, w, b, stride, padding, dilation, groups)
    geometry = check_convolution(check, x, w, b, stride, padding, dilation, groups)
    check.require(geometry.stride == (1,), "stride", f"is {stride}", "to be 1 with segment_ids")
    return _packed(x, w, b, segment_ids, geometry=geometry)


def causal_conv1d_update(
    x: Float[Array, "*batch T C"],
    state: Float[Array, "*batch history C"],
    w: Float[Array, "K 1 C"],
    b: Bias = None,
    *,
    dilation: PerAxis = 1,
) -> tuple[Float[Array, "*batch T C"], Float[Array, "*batch history C"]]:
    """Continue a depthwise `causal_conv1d`, and return `(y, the new state)`.

    The state holds the latest `dilation·(K − 1)` inputs, oldest first, and starts as zeros. It
    keeps its dtype, so that it can be the carry of a loop.
    """
    check = Checks("causal_conv1d_update")
    check.floats("x", x, "...batch T C")
    check.floats("w", w, "K 1 C")
    check.sizes["history"] = _history(check, w, dilation)
    check.floats("state", state, "...batch history C")
    x, state = jnp.asarray(x), jnp.asarray(state)
    if not x.size:
        return x, state
    joined = on_auto_axes(lambda *parts: jnp.concatenate(parts, -2, x.dtype), state, x, like=x)
    y = convolve(Checks(check.op), joined, w, b, 1, ((0, 0),), dilation, x.shape[-1])
    return y, joined[..., x.shape[-2] :, :].astype(state.dtype)


def _history(check: Checks, w: Array, dilation: PerAxis) -> int:
    return check.per_axis("dilation", dilation, 1, lowest=1)[0] * (w.shape[0] - 1)


def _visible(segment_ids: Array, taps: int, geometry: Geometry) -> Iterator[Array]:
    """For each tap, the `[B, T, 1]` outputs at which it meets a sample of their own run."""
    ids = merge_batch(segment_ids, 1)[..., None]
    # Counted from 1, since the padding reads 0. An id may come back later, as a new run.
    run = 1 + jnp.cumsum(ids != jnp.roll(ids, 1, axis=1), axis=1, dtype=jnp.int32)
    return (earlier == run for earlier in tap_views(run, (taps,), geometry))


def _single_taps(taps: int, geometry: Geometry) -> list[Geometry]:
    lags = (geometry.dilation[0] * (taps - 1 - k) for k in range(taps))
    return [geometry._replace(padding=((lag, -lag),)) for lag in lags]


def _packed_forward(
    x: Array, w: Array, b: Bias, segment_ids: Array, *, geometry: Geometry
) -> tuple[Array, tuple]:
    rows, kernel = merge_batch(x, 2), w.astype(x.dtype)
    y = jnp.float32(0) if b is None else b
    taps = zip(_visible(segment_ids, len(w), geometry), _single_taps(len(w), geometry), strict=True)
    for k, (visible, tap) in enumerate(taps):
        y += jnp.where(visible, correlate(rows, kernel[k : k + 1], tap), 0)
    return y.astype(x.dtype).reshape(*x.shape[:-1], w.shape[-1]), (x, w, segment_ids)


def _packed_backward(saved: tuple, g: Array, *, geometry: Geometry) -> tuple[Array | None, ...]:
    x, w, segment_ids = saved
    rows, g, kernel = merge_batch(x, 2), merge_batch(g, 2), w.astype(x.dtype)
    dx, dw = jnp.float32(0), []
    taps = zip(_visible(segment_ids, len(w), geometry), _single_taps(len(w), geometry), strict=True)
    for k, (visible, tap) in enumerate(taps):
        seen = jnp.where(visible, g, 0)
        dx += input_gradient(seen, kernel[k : k + 1], x.shape[-2:-1], tap)
        dw.append(kernel_gradient(rows, seen, (1, *w.shape[1:]), tap))
    return dx.reshape(x.shape), jnp.concatenate(dw), sum_to_shape(g, w.shape[-1:]), None


_packed = define_op(_packed_forward, _packed_backward)
