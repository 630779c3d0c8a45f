"""Steers XLA round its weak spots on a CPU. On other devices nothing here changes a program.

One of them is its schedule, which runs each operation as soon as its operands exist. What the
backward derives from weights or saved arrays alone is thus made early, and held in every layer.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Real

from brojax._target import target
from brojax.ops._vjp import differentiated_as, widen

_STRIPS = 8  # Runs of memory that a core reads at once. 4 and 16 are slower.


def stored(x: Array) -> Array:
    """Compute x once and as it is shaped, and not again inside each of its uses."""
    return lax.optimization_barrier(x) if target().is_cpu else x


def cast_late(x: Array, w: Array) -> tuple[Array, Array]:
    """Both, such that w cannot be cast to the dtype of x before x exists."""
    return lax.optimization_barrier((x, w)) if target().is_cpu and w.dtype != x.dtype else (x, w)


def remade_late(x: Array, g: Array) -> tuple[Array, Array]:
    """Both, such that x waits for g. If x is cheap to make, as by a norm, its source is held."""
    if not target().is_cpu:
        return x, g
    arrived, g = lax.optimization_barrier((True, g))
    return jnp.where(arrived, x, 0), g


def row_blocks(x: Array, w: Array) -> int:
    """Into how many parts to cut the rows of `x @ w`. XLA is slower on many rows at once."""
    # Rows that are split between devices would have to move to make the blocks.
    if not (target().is_cpu and target().devices == 1 and w.ndim == 2 and w.size >= 2**19):
        return 1
    return min(x.size // len(w) // 512, 16) if isinstance(x.size, int) else 1  # Or symbolic.


def is_decoding(x: Array, w: Array) -> bool:
    """Whether x is one token of one sequence, so that reading w is all that `x @ w` costs."""
    one_token = x.shape[:-1] == (1, 1) and x.shape[-1] % _STRIPS == 0 and x.dtype == jnp.float32
    return target().is_cpu and one_token and w.size >= 2**16


def project_token(x: Float[Array, "1 1 in"], w: Real[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """`x @ w` as a loop that reads w on every core, as it is stored, several strips at a time.

    XLA's own product of one row uses one core, and first copies a narrower w to float32.
    """
    return differentiated_as(lambda x, w: x @ widen(w), _in_strips)(x, w)


@jax.custom_batching.custom_vmap
def _in_strips(x: Array, w: Array) -> Array:
    strips = jnp.split(x.reshape(-1, 1) * widen(w), _STRIPS)
    rows = stored(functools.reduce(jnp.add, strips))
    return jnp.ones((1, 1, len(rows)), jnp.float32) @ rows


@_in_strips.def_vmap
def _project_tokens(size: int, batched: list[bool], x: Array, w: Array) -> tuple[Array, bool]:
    """The loop would hold an eighth of w for each token."""
    axes = [0 if is_batched else None for is_batched in batched]
    return jax.vmap(jnp.matmul, axes)(x, widen(w)), True
