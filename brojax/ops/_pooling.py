"""Pools the pixels of an image."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from brojax.ops._axis_map import AxisMap, map_axes
from brojax.ops._checks import Checks, PerAxis
from brojax.ops._convolution import merge_batch
from brojax.ops._correlation import Geometry, Sizes, tap_views
from brojax.ops._vjp import define_op, straight_through, widen
from brojax.ops._windows import check_sliding_window


def avg_pool2x(x: Float[Array, "*batch H W C"]) -> Float[Array, "*batch H/2 W/2 C"]:
    """The mean of each 2×2 block. The backward saves nothing."""
    check = Checks("avg_pool2x")
    check.floats("x", x, "... H W C")
    even = x.shape[-3] % 2 == x.shape[-2] % 2 == 0
    check.require(even, "x", f"has shape {list(x.shape)}", "an even height and width")
    return _avg_pool2x(x)


def _avg_pool2x_forward(x: Array) -> tuple[Array, None]:
    *batch, height, width, channels = x.shape
    blocks = widen(x).reshape(*batch, height // 2, 2, width // 2, 2, channels)
    rows = blocks[..., 0, :] + blocks[..., 1, :]
    return ((rows[..., 0, :, :] + rows[..., 1, :, :]) / 4).astype(x.dtype), None


def _avg_pool2x_backward(_: None, g: Array) -> tuple[Array]:
    return ((g / 4).repeat(2, -3).repeat(2, -2),)


_avg_pool2x = define_op(_avg_pool2x_forward, _avg_pool2x_backward)


def adaptive_avg_pool2d(
    x: Float[Array, "*batch H W C"], *, size: PerAxis
) -> Float[Array, "*batch Ho Wo C"]:
    """Along each axis, output o averages the inputs `[⌊o·n/size⌋, ⌈(o + 1)·n/size⌉)`.

    The backward saves nothing.
    """
    check = Checks("adaptive_avg_pool2d")
    check.floats("x", x, "... H W C")
    height, width = check.per_axis("size", size, 2, lowest=1)
    return map_axes(x, maps=(_bins(-3, x.shape[-3], height), _bins(-2, x.shape[-2], width)))


def _bins(axis: int, n_in: int, n_out: int) -> AxisMap:
    o = np.arange(n_out)
    starts = o * n_in // n_out
    counts = -(-(o + 1) * n_in // n_out) - starts
    targets, places = np.nonzero(np.arange(counts.max()) < counts[:, None])
    return AxisMap(axis, n_in, n_out, starts[targets] + places, targets, 1 / counts[targets])


def max_pool2d(
    x: Float[Array, "*batch H W C"],
    *,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
) -> Float[Array, "*batch Ho Wo C"]:
    """The maximum under a sliding kernel. `stride` defaults to `kernel`, and padding is −inf.

    The backward saves the winners, and gives all of g to the first in row-major order.
    """
    check = Checks("max_pool2d")
    check.floats("x", x, "... H W C")
    sides = tuple((n, n) for n in check.per_axis("padding", padding, 2, lowest=0))
    stride = kernel if stride is None else stride
    taps, geometry = check_sliding_window(check, x, kernel, stride, sides)
    return _max_pool(x, taps=taps, geometry=geometry, size=x.shape[-3:-1])


def _pixel_numbers(size: Sizes) -> Array:
    """`[1, H, W, 1]`, counted from 1, since the padding reads 0."""
    return jnp.arange(1, 1 + size[0] * size[1], dtype=jnp.int32).reshape(1, *size, 1)


def _first_maximum(x: Array, pixels: Array, taps: Sizes, geometry: Geometry) -> tuple[Array, Array]:
    views = zip(
        tap_views(x, taps, geometry, -np.inf), tap_views(pixels, taps, geometry), strict=True
    )
    best, winner = next(views)
    for value, pixel in views:
        winner = jnp.where((value > best) | (winner == 0), pixel, winner)
        best = jnp.maximum(best, value)
    return best, jnp.broadcast_to(winner, best.shape)


def _places(pixels: Array) -> tuple[Array, Array, Array]:
    """The index into `[B, H·W, C]` of a pixel for each output."""
    images, *_, channels = pixels.shape
    return jnp.arange(images).reshape(-1, 1, 1, 1), pixels, jnp.arange(channels)


def _max_pool_forward(
    x: Array, *, taps: Sizes, geometry: Geometry, size: Sizes
) -> tuple[Array, Array]:
    # Along each row and then down the columns: kH + kW steps, and the same first maximum.
    (down, across), (vertical, horizontal) = geometry.stride, geometry.padding
    rows = geometry._replace(stride=(1, across), padding=((0, 0), horizontal))
    columns = geometry._replace(stride=(down, 1), padding=(vertical, (0, 0)))
    images = merge_batch(x, 3)
    in_rows = _first_maximum(images, _pixel_numbers(size), (1, taps[1]), rows)
    y, winners = _first_maximum(*in_rows, (taps[0], 1), columns)
    pixels = lax.collapse(images, 1, 3).at[_places(winners - 1)]
    # In a tie, `maximum` would share the slope out.
    y = straight_through(pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False), y)
    return y.reshape(x.shape[:-3] + y.shape[1:]), winners


def _max_pool_backward(
    winners: Array, g: Array, *, taps: Sizes, geometry: Geometry, size: Sizes
) -> tuple[Array]:
    images, channels, pixels = winners.shape[0], g.shape[-1], size[0] * size[1]
    dx = jnp.zeros((images, 1 + pixels, channels), jnp.float32)
    dx = dx.at[_places(winners)].add(widen(g).reshape(winners.shape), mode="promise_in_bounds")
    return (dx[:, 1:].reshape(*g.shape[:-3], *size, channels),)


_max_pool = define_op(_max_pool_forward, _max_pool_backward)
