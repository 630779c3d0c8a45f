"""The residual block of a diffusion U-Net."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from brojax.ops._activations import silu
from brojax.ops._checks import Checks
from brojax.ops._convolution import conv2d
from brojax.ops._norms import group_norm
from brojax.ops._vjp import widen
from brojax.sharding import on_auto_axes

Pair = tuple[Array, Array | None]


def resblock(
    x: Float[Array, "*batch H W in"],
    norm1: Pair,
    conv1: Pair,
    norm2: Pair,
    conv2: Pair,
    skip: Pair | None = None,
    *,
    shift: Float[Array, "*#batch out"] | None = None,
    num_groups: int = 32,
    eps: float = 1e-5,
) -> Float[Array, "*batch H W out"]:
    """`conv2(silu(norm2(conv1(silu(norm1(x))) + shift))) + skip(x)`, with group norms.

    The backward saves the operands, and recomputes the rest.

    Args:
        norm1, norm2: `(scale, bias)`.
        conv1, conv2: `(w, b)` of 3×3 convolutions. b may be None.
        skip: `(w, b)` of a 1×1 convolution, or None for the identity.
        shift: `[C_out]` or `[..., C_out]`, shared by all pixels.
    """
    check = Checks("resblock")
    check.floats("x", x, "...batch H W in")
    check.require(all(x.shape[-3:-1]), "x", f"has shape {list(x.shape)}", "at least one pixel")
    _check_pair(check, "norm1", norm1, "in")
    _check_pair(check, "conv1", conv1, "3 3 in out")
    _check_pair(check, "norm2", norm2, "out")
    _check_pair(check, "conv2", conv2, "3 3 out out")
    widths = check.sizes["in"], check.sizes["out"]
    if skip is None:
        needs = "to map {} channels to {}".format(*widths)
        check.require(widths[0] == widths[1], "skip", "is None", needs)
    else:
        _check_pair(check, "skip", skip, "1 1 in out")
    if shift is not None:
        check.floats("shift", shift, "out" if np.ndim(shift) == 1 else "...batch out")
    for width in widths:
        check.divides("num_groups", num_groups, width, "channels")
    check.at_least("eps", eps, 0)

    def block(x: Array, first: tuple, second: tuple, skip: Pair | None, shift: Array) -> Array:
        def stage(h: Array, norm: Pair, conv: Pair) -> Array:
            # Only what enters and leaves a convolution is rounded to 16 bits.
            h = silu(group_norm(h, *norm, num_groups=num_groups, eps=eps))
            h = widen(conv2d(h.astype(x.dtype), conv[0], padding=1))
            return h if conv[1] is None else h + conv[1]

        h = stage(widen(x), *first)
        if shift is not None:
            h += shift[..., None, None, :]
        return (stage(h, *second) + (x if skip is None else conv2d(x, *skip))).astype(x.dtype)

    operands = x, (norm1, conv1), (norm2, conv2), skip, shift
    return on_auto_axes(jax.checkpoint(block), *operands, like=x)


def _check_pair(check: Checks, name: str, pair: Pair, axes: str) -> None:
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    check.require(is_pair, name, f"is a {type(pair).__name__}", "to be a pair of weight and bias")
    check.floats(f"{name}[0]", pair[0], axes)
    check.floats(f"{name}[1]", pair[1], axes.split()[-1])
