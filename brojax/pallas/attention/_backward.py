"""The backward, as one kernel for each side's gradients, so that none needs atomics."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax._attention_spec import Scoring, Visibility
from brojax.pallas._padding import crop
from brojax.pallas._sharding import per_shard
from brojax.pallas.attention._dbias import bias_gradient
from brojax.pallas.attention._dkv import key_gradients
from brojax.pallas.attention._dq import query_gradients
from brojax.pallas.attention._problem import OPERAND_AXES, prepare, with_cotangent


def backward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    visibility: Visibility,
    scoring: Scoring,
    out: Float[Array, "B T H D"],
    lse: Float[Array, "B H T"],
    g: Float[Array, "B T H D"],
) -> tuple[jax.Array, jax.Array, jax.Array, Scoring]:
    """The gradients of q, k, v and `scoring`. jit drops a kernel whose results go unused."""
    dq, dk, dv, dscoring = per_shard(
        _backward,
        *(q, k, v, visibility, scoring, out, lse, g),
        axes=(*OPERAND_AXES, "b.h", "bh", "b.h"),
        result_axes=("b.h", "b.h", "b.h", "bh"),
    )
    return dq, dk, dv, jax.tree.map(_sum_like, dscoring, scoring)


@jax.jit
def _backward(
    q: jax.Array, k: jax.Array, v: jax.Array, visibility: Visibility, scoring: Scoring, *saved: Any
) -> tuple[jax.Array, jax.Array, jax.Array, Scoring]:
    problem = with_cotangent(prepare(q, k, v, visibility, scoring), *saved)
    of_queries, of_keys = query_gradients(problem), key_gradients(problem)
    if scoring.bias is not None:
        dbias = bias_gradient(problem)[..., : scoring.bias.shape[2], : scoring.bias.shape[3]]
        scoring = dataclasses.replace(scoring, bias=dbias)
    if scoring.row_bias is not None and scoring.column_bias is not None:
        both, rows = of_queries["grid_bias"], scoring.row_bias.shape[-1]
        scoring = dataclasses.replace(
            scoring,
            row_bias=crop(both, scoring.row_bias),
            column_bias=crop(both[..., rows:], scoring.column_bias),
        )
    return crop(of_queries["q"], q), crop(of_keys["k"], k), crop(of_keys["v"], v), scoring


def _sum_like(gradient: jax.Array, operand: jax.Array) -> jax.Array:
    """A bias that devices share comes back with one gradient from each of them."""
    shared = tuple(axis for axis in (0, 1) if gradient.shape[axis] != operand.shape[axis])
    return gradient.sum(shared, jnp.float32, keepdims=True).astype(operand.dtype)
