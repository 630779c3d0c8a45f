"""Rotary position embeddings: three ways to find the angles, and one rotation."""

from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from brojax._target import target
from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, widen

Pairing = Literal["adjacent", "half"]
Heads = Float[Array, "*batch T H D"]


def rope(
    x: Heads,
    *,
    positions: Real[Array, "*#batch #T"] | None = None,
    offset: int | Array = 0,
    theta: float = 10000.0,
    rotary_dim: int | None = None,
    pairing: Pairing = "adjacent",
) -> Heads:
    """Turn pair i of each head's first R channels by `(position + offset)·theta^(−2i/R)`.

    Args:
        positions: `0..T−1` by default.
        offset: a scalar, which may be traced.
        rotary_dim: R, by default the whole head.
        pairing: `"adjacent"` pairs channel 2i with 2i + 1. `"half"` pairs i with i + R/2, as
            Hugging Face checkpoints do.
    """
    check = _check_heads("rope", x, pairing)
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    _check_width(check, "x" if rotary_dim is None else "rotary_dim", width)
    check.broadcasts("positions", positions, x.shape[:-2])
    check.shape("offset", offset, "")
    check.positive("theta", theta)
    if positions is None:
        positions = jnp.arange(x.shape[-3])
    angles = (widen(positions) + widen(offset))[..., None] * frequencies(theta, width).astype("f4")
    return _rotate(x, jnp.cos(angles), jnp.sin(angles), pairing=pairing)


def rope_apply(
    x: Heads,
    cos: Float[Array, "*#batch #T pairs"],
    sin: Float[Array, "*#batch #T pairs"],
    *,
    pairing: Pairing = "adjacent",
) -> Heads:
    """`rope` with the caller's tables, which are constants and need not have unit length.

    A pair `(a, b)` becomes `(a·cos − b·sin, a·sin + b·cos)`. The backward saves only the tables.
    """
    check = _check_heads("rope_apply", x, pairing)
    check.floats("cos", cos, "...rows pairs")
    _check_width(check, "cos", 2 * cos.shape[-1])
    check.broadcasts("cos", cos, (*x.shape[:-2], cos.shape[-1]))
    check.floats("sin", sin, "...rows pairs")
    return _rotate(x, cos, sin, pairing=pairing)


def mrope(
    x: Heads,
    positions: Real[Array, "*#batch #T 3"],
    *,
    sections: tuple[int, int, int],
    theta: float = 10000.0,
    interleaved: bool = False,
    pairing: Pairing = "adjacent",
) -> Heads:
    """`rope` over (time, row, column) positions, with one ladder of frequencies through all three.

    Args:
        sections: how many pairs each of the three axes turns, in that order.
        interleaved: deal the pairs out in turn, as Qwen3-VL does. Time takes those left over.
    """
    check = _check_heads("mrope", x, pairing)
    counts = len(sections) == 3 and min(sections) >= 0
    check.require(counts, "sections", f"is {sections}", "three counts >= 0")
    _check_width(check, "sections", 2 * sum(sections))
    check.broadcasts("positions", positions, (*x.shape[:-2], 3))
    check.positive("theta", theta)
    axis = axes_of_pairs(sections, sum(sections), interleaved=interleaved)
    ladders = (axis == np.arange(3)[:, None]) * frequencies(theta, 2 * sum(sections)).astype("f4")
    angles = (widen(positions)[..., None] * ladders).sum(-2)
    return _rotate(x, jnp.cos(angles), jnp.sin(angles), pairing=pairing)


def frequencies(theta: float, width: int) -> np.ndarray:
    """Radians a position, in float64, for each pair of `width` channels."""
    return theta ** -(np.arange(0, width, 2) / width)


def axes_of_pairs(sections: tuple[int, ...], pairs: int, *, interleaved: bool) -> np.ndarray:
    """For each pair, whether it turns with the time (0), the row (1) or the column (2)."""
    if not interleaved:
        return np.repeat(np.arange(3), sections)
    turn, dealt_to = np.divmod(np.arange(pairs), 3)
    return np.where(turn < np.take(sections, dealt_to), dealt_to, 0)


def _check_heads(op: str, x: Array, pairing: Pairing) -> Checks:
    check = Checks(op)
    check.floats("x", x, "... T H D")
    check.one_of("pairing", pairing, get_args(Pairing))
    return check


def _check_width(check: Checks, name: str, width: int) -> None:
    head = check.sizes["D"]
    fits = width % 2 == 0 and 0 < width <= head
    check.require(fits, name, f"gives {width} channels to turn", f"an even number from 2 to {head}")


def _turn(x: Array, cos: Array, sin: Array, pairing: Pairing) -> Array:
    pairs = cos.shape[-1]
    turning, passing = jnp.split(x, [2 * pairs], -1)
    shape, axis = ((pairs, 2), -1) if pairing == "adjacent" else ((2, pairs), -2)
    cos, sin = (jnp.expand_dims(widen(table)[..., None, :], axis) for table in (cos, sin))
    paired = turning.reshape(*x.shape[:-1], *shape)
    if target().platform == "gpu":  # With a formula for each half, XLA would launch each alone.
        signs = np.array([-1, 1], np.float32).reshape(2, *[1] * ~axis)
        turned = paired * cos + jnp.flip(paired, axis) * (sin * signs)
    else:  # A CPU is slow to flip.
        a, b = jnp.split(paired, 2, axis)
        turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis)
    turned = turned.reshape(turning.shape)
    return jnp.concatenate([turned.astype(x.dtype), passing], -1)


def _rotate_forward(x: Array, cos: Array, sin: Array, *, pairing: Pairing) -> tuple[Array, tuple]:
    return _turn(x, cos, sin, pairing), (cos, sin)


def _rotate_backward(saved: tuple, g: Array, *, pairing: Pairing) -> tuple[Array, None, None]:
    cos, sin = saved
    return _turn(g, cos, -sin, pairing), None, None


_rotate = define_op(_rotate_forward, _rotate_backward, constants=[1, 2])
