"""Changes the size of images and signals."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from brojax.ops._activations import softmax
from brojax.ops._axis_map import AxisMap, map_axes
from brojax.ops._checks import Checks, PerAxis
from brojax.ops._vjp import widen
from brojax.ops._windows import unfold2d
from brojax.sharding import on_auto_axes


def resize2d(
    x: Float[Array, "*batch H W C"],
    *,
    size: PerAxis,
    mode: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    align_corners: bool = False,
    cubic_a: float = -0.5,
) -> Float[Array, "*batch Ho Wo C"]:
    """Resize with no antialiasing, clamping taps to the border. The backward saves nothing.

    Args:
        mode: `"nearest"` rounds half to even, which is neither PyTorch's rule nor `jax.image`'s.
        align_corners: output o samples `o·(n_in − 1)/(n_out − 1)`, not `(o + ½)·n_in/n_out − ½`.
        cubic_a: −0.5 is Pillow's bicubic kernel, and −0.75 is PyTorch's.
    """
    check = Checks("resize2d")
    check.floats("x", x, "... H W C")
    check.one_of("mode", mode, ("nearest", "bilinear", "bicubic"))
    height, width = check.per_axis("size", size, 2, lowest=0)
    maps = (
        _interpolation(check, x, -2, width, mode, align_corners, cubic_a),
        _interpolation(check, x, -3, height, mode, align_corners, cubic_a),
    )
    return map_axes(x, maps=maps)


def resample1d(
    x: Float[Array, "*batch T C"], *, length: int, mode: Literal["nearest", "linear"] = "linear"
) -> Float[Array, "*batch To C"]:
    """`resize2d` along T, with the corners not aligned."""
    check = Checks("resample1d")
    check.floats("x", x, "... T C")
    check.one_of("mode", mode, ("nearest", "linear"))
    (length,) = check.per_axis("length", length, 1, lowest=1)
    return map_axes(x, maps=(_interpolation(check, x, -2, length, mode),))


def _interpolation(
    check: Checks,
    x: Array,
    axis: int,
    n_out: int,
    mode: str,
    align_corners: bool = False,
    a: float = -0.5,
) -> AxisMap:
    n_in, o = x.shape[axis], np.arange(n_out)[:, None]
    check.require(n_in or not n_out, "x", f"has shape {list(x.shape)}", "something to sample")
    # The position is a ratio of integers, so that a tie is exactly a tie.
    if align_corners:
        numerator, denominator = o * (n_in - 1), max(n_out - 1, 1)
    else:
        numerator, denominator = (2 * o + 1) * n_in - n_out, max(2 * n_out, 1)
    floor, remainder = np.divmod(numerator, denominator)
    fraction = remainder / denominator
    if mode == "nearest":
        taps, weights = floor + (2 * remainder + floor % 2 > denominator), np.ones(o.shape)
    elif mode == "bicubic":
        taps, d = floor + np.arange(-1, 3), np.abs(fraction - np.arange(-1, 3))
        near, far = (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) ** 2
        weights = np.where(d < 1, near, far)
    else:
        taps, weights = floor + np.arange(2), np.hstack([1 - fraction, fraction])
    targets = np.broadcast_to(o, taps.shape).ravel()
    return AxisMap(axis, n_in, n_out, taps.clip(0, n_in - 1).ravel(), targets, weights.ravel())


def convex_upsample(
    x: Float[Array, "*batch H W C"], logits: Float[Array, "*batch H W 9 s s"]
) -> Float[Array, "*batch s*H s*W C"]:
    """Make each pixel s×s, each new one a softmax blend of the old one's 3×3 neighbours.

    The neighbours are in row-major order, and clamped to the border.
    """
    check = Checks("convex_upsample")
    check.floats("x", x, "...batch H W C")
    check.floats("logits", logits, "...batch H W 9 s s")
    x = jnp.asarray(x)
    *batch, height, width, channels = x.shape
    shape = (*batch, height * logits.shape[-1], width * logits.shape[-1], channels)
    if not height * width:
        return jnp.zeros(shape, x.dtype)

    def blend(x: Array, logits: Array) -> Array:
        neighbours = unfold2d(widen(x), kernel=3, padding=1, mode="edge")
        weights = softmax(jnp.moveaxis(widen(logits), -3, -1))
        y = jnp.einsum("...ijabm,...ijmc->...iajbc", weights, neighbours, precision="highest")
        return y.reshape(shape).astype(x.dtype)

    return on_auto_axes(blend, x, logits, like=x)
