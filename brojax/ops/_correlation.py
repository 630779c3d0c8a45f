"""The cross-correlation under every convolution, on any number of axes, and its two gradients.

x is `[B, *size, C_in]` and w is `[*taps, C_in/groups, C_out]`. Both have one dtype.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from brojax.ops._vjp import widen

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]

# Up to here a depthwise kernel is a sum of shifted products, which XLA fuses into one pass.
_MAX_UNROLLED_TAPS = 64


class Geometry(NamedTuple):
    """Where the taps fall, with one entry for each axis."""

    stride: Sizes
    padding: Padding  # Negative padding crops.
    dilation: Sizes
    spacing: Sizes  # Between the inputs. A transposed convolution spreads them out.
    groups: int

    def padded_size(self, size: Sizes) -> Sizes:
        spans = map(span, size, self.spacing)
        return tuple(n + sum(sides) for n, sides in zip(spans, self.padding, strict=True))

    def output_size(self, size: Sizes, taps: Sizes) -> Sizes:
        axes = zip(self.padded_size(size), taps, self.dilation, self.stride, strict=True)
        return tuple((n - span(k, d)) // s + 1 for n, k, d, s in axes)


def span(count: int, step: int) -> int:
    """How many places `count` points cover when they are `step` apart."""
    return max((count - 1) * step + 1, 0)


def correlate(x: Array, w: Array, geometry: Geometry) -> Array:
    taps = w.shape[:-2]
    if _is_depthwise(w.shape, geometry):
        weights = widen(w).reshape(math.prod(taps), w.shape[-1])
        first, *rest = (tap * weights[i] for i, tap in enumerate(tap_views(x, taps, geometry)))
        return sum(rest, first)
    if _paints_tiles(taps, geometry):
        tiles = jnp.tensordot(
            x, jnp.flip(w, range(len(taps))), (-1, -2), preferred_element_type=jnp.float32
        )
        size = geometry.output_size(x.shape[1:-1], taps)
        return tiles.transpose(_tile_order(len(taps))).reshape(x.shape[0], *size, w.shape[-1])
    spatial = range(1, x.ndim - 1)
    image, kernel = (0, x.ndim - 1, *spatial), (x.ndim - 1, x.ndim - 2, *range(len(taps)))
    return _xla_convolution(
        x,
        w,
        window_strides=geometry.stride,
        padding=geometry.padding,
        lhs_dilation=geometry.spacing,
        rhs_dilation=geometry.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image, kernel, image),
        feature_group_count=geometry.groups,
    )


def input_gradient(g: Array, w: Array, size: Sizes, geometry: Geometry) -> Array:
    """The transposed convolution of g: reverse the taps, swap in with out, stride with spacing."""
    *taps, group_in, channels_out = w.shape
    groups = geometry.groups
    grouped = jnp.flip(w, range(len(taps))).reshape(*taps, group_in, groups, channels_out // groups)
    swapped = grouped.swapaxes(-1, -3).reshape(*taps, channels_out // groups, groups * group_in)
    axes = zip(
        map(span, taps, geometry.dilation),
        map(span, size, geometry.spacing),
        map(span, g.shape[1:-1], geometry.stride),
        geometry.padding,
        strict=True,
    )
    padding = tuple((k - 1 - low, n - m + low) for k, n, m, (low, _) in axes)
    back = geometry._replace(stride=geometry.spacing, spacing=geometry.stride, padding=padding)
    return correlate(g, swapped, back)


def kernel_gradient(x: Array, g: Array, shape: Sizes, geometry: Geometry) -> Array:
    """The correlation of x with g, summed over the batch."""
    taps, summed = shape[:-2], tuple(range(x.ndim - 1))
    if _is_depthwise(shape, geometry):
        sums = [(tap * widen(g)).sum(summed) for tap in tap_views(x, taps, geometry)]
        return jnp.stack(sums).reshape(shape)
    if _paints_tiles(taps, geometry):
        cut = itertools.chain(*zip(x.shape[1:-1], taps, strict=True))
        pixels = (0, *range(1, 2 * len(taps), 2))
        tiles = g.reshape(g.shape[0], *cut, g.shape[-1])
        dw = jnp.tensordot(x, tiles, (summed, pixels), preferred_element_type=jnp.float32)
        return jnp.flip(jnp.moveaxis(dw, 0, -2), range(len(taps)))
    axes = zip(
        map(span, taps, geometry.dilation),
        map(span, x.shape[1:-1], geometry.spacing),
        map(span, g.shape[1:-1], geometry.stride),
        geometry.padding,
        strict=True,
    )
    image, kernel = (x.ndim - 1, *summed), (x.ndim - 2, x.ndim - 1, *range(len(taps)))
    return _xla_convolution(
        x,
        g,
        window_strides=geometry.dilation,
        padding=[(low, k - 1 + m - n - low) for k, n, m, (low, _) in axes],
        lhs_dilation=geometry.spacing,
        rhs_dilation=geometry.stride,
        dimension_numbers=lax.ConvDimensionNumbers(image, image, kernel),
        batch_group_count=geometry.groups,
    )


def tap_views(x: Array, taps: Sizes, geometry: Geometry, fill: float = 0) -> Iterator[Array]:
    """For each tap, in row-major order, the inputs that it meets: `[B, *output size, C_in]`."""
    outputs = geometry.output_size(x.shape[1:-1], taps)
    for tap in itertools.product(*map(range, taps)):
        # Each view pads and crops for itself, so no padded copy of x is ever stored.
        edges = []
        for axis, k in enumerate(tap):
            low = geometry.padding[axis][0] - k * geometry.dilation[axis]
            needed = span(outputs[axis], geometry.stride[axis])
            high = needed - low - span(x.shape[1 + axis], geometry.spacing[axis])
            edges.append((low, high, geometry.spacing[axis] - 1))
        view = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        yield lax.slice(view, (0,) * x.ndim, view.shape, (1, *geometry.stride, 1))


def _is_depthwise(shape: Sizes, geometry: Geometry) -> bool:
    return shape[-2:] == (1, geometry.groups) and math.prod(shape[:-2]) <= _MAX_UNROLLED_TAPS


def _paints_tiles(taps: Sizes, geometry: Geometry) -> bool:
    """Whether each input has a tile of outputs to itself, so that one matmul makes them all."""
    ones = (1,) * len(taps)
    return geometry == Geometry(ones, tuple((k - 1, k - 1) for k in taps), ones, taps, 1)


def _tile_order(rank: int) -> Sizes:
    """From `[B, *size, *taps, C]` to each axis followed by its taps."""
    return (0, *(axis + i for axis in range(1, rank + 1) for i in (0, rank)), 2 * rank + 1)


def _xla_convolution(lhs: Array, rhs: Array, **options: Any) -> Array:
    def convolve(lhs: Array, rhs: Array) -> Array:
        return widen(lax.conv_general_dilated(lhs, rhs, **options))

    if lhs.dtype != jnp.float16:
        return convolve(lhs, rhs)
    # Only the CPU accumulates in float16. Asking a GPU for float32 would forgo its tensor cores.
    return lax.platform_dependent(
        lhs, rhs, cpu=lambda lhs, rhs: convolve(widen(lhs), widen(rhs)), default=convolve
    )
