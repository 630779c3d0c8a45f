"""Attention with its four projections, and a summary of its weights."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from brojax.ops._attention._operands import Scale, checked_options, fold_scale, traced_once
from brojax.ops._attention._sequences import attention
from brojax.ops._checks import Checks, as_mask
from brojax.ops._dense import linear
from brojax.ops._implementation import Implementation

# (weight, bias) for the queries, the keys, the values and the output.
Projections = tuple[tuple[Array, Array | None], ...]


def multi_head_attention(
    x: Float[Array, "*batch T E"],
    wq: Float[Array, "E E"],
    wk: Float[Array, "Ec E"],
    wv: Float[Array, "Ec E"],
    wo: Float[Array, "E E"],
    *,
    num_heads: int,
    context: Float[Array, "*batch S Ec"] | None = None,
    bq: Float[Array, " E"] | None = None,
    bk: Float[Array, " E"] | None = None,
    bv: Float[Array, " E"] | None = None,
    bo: Float[Array, " E"] | None = None,
    key_mask: Shaped[Array, "*batch S"] | None = None,
    query_mask: Shaped[Array, "*batch T"] | None = None,
    bias: Float[Array, "... #T #S"] | None = None,
    scale: Scale = None,
    causal: bool = False,
    return_weights: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Project x to queries and `context` to keys and values, attend, and project the result.

    Args:
        context: x by default.
        query_mask: the rows that it drops are exactly zero, `bo` included. Padded self-attention
            passes one mask as both this and `key_mask`.
        return_weights: return `(out, weights)`, the weights `[..., T, S]` being the mean over the
            heads. Only this takes memory in proportion to T·S.
    """
    check = Checks("multi_head_attention")
    check.floats("x", x, "...batch T E")
    check.floats("context", x if context is None else context, "...batch S Ec")
    projections = ((wq, bq), (wk, bk), (wv, bv), (wo, bo))
    check_projections(check, projections, num_heads, context_axis="Ec")
    check.shape("key_mask", key_mask, "...batch S")
    check.shape("query_mask", query_mask, "...batch T")
    check.floats("bias", bias)
    check.broadcasts("bias", bias, (*x.shape[:-2], num_heads, x.shape[-2], check.sizes["S"]))
    options = checked_options(check, scale, implementation, causal=bool(causal))
    operands = (x, context, projections, key_mask, query_mask, bias)
    return _multi_head_attention(
        *operands, num_heads=num_heads, return_weights=return_weights, **options
    )


@traced_once
def _multi_head_attention(
    x: Array,
    context: Array | None,
    projections: Projections,
    key_mask: Array | None,
    query_mask: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    return_weights: bool,
    scale: Scale,
    **options: Any,
) -> Any:
    batch = x.shape[:-2]

    def one_batch_axis(a: Array, other_axes: int) -> Array:
        shape = a.shape[-other_axes:]
        return jnp.broadcast_to(a, (*batch, *shape)).reshape(math.prod(batch), *shape)

    def in_heads(source: Array, projection: tuple[Array, Array | None]) -> Array:
        y = one_batch_axis(linear(source, *projection), 2)
        return y.reshape(*y.shape[:2], num_heads, y.shape[2] // num_heads)

    context = x if context is None else context.astype(x.dtype)
    q, k, v = map(in_heads, (x, context, context), projections)
    if key_mask is not None:
        key_mask = one_batch_axis(as_mask(key_mask), 1)
    if bias is not None:
        shared = math.prod(bias.shape[:-3]) == 1
        bias = bias.reshape(bias.shape[-3:]) if shared else one_batch_axis(bias, 3)
    q, scale = fold_scale(q, scale)
    heads = attention(q, k, v, scale=scale, key_mask=key_mask, bias=bias, **options)
    results = [linear(heads.reshape(x.shape), *projections[3])]
    if return_weights:
        weights = _mean_weights(q, k, key_mask, bias, scale=scale, causal=options["causal"])
        results.append(weights.reshape(*batch, *weights.shape[1:]))
    if query_mask is not None:
        results = [jnp.where(as_mask(query_mask)[..., None], y, 0) for y in results]
    return tuple(results) if return_weights else results[0]


def check_projections(
    check: Checks, projections: Projections, num_heads: int, *, context_axis: str
) -> None:
    for role, (w, b) in zip("qkvo", projections, strict=True):
        check.floats(f"w{role}", w, f"{context_axis if role in 'kv' else 'E'} E")
        check.floats(f"b{role}", b, "E")
    check.divides("num_heads", num_heads, check.sizes["E"], "channels of x")


def _mean_weights(
    q: Array, k: Array, key_mask: Array | None, bias: Array | None, *, scale: float, causal: bool
) -> Float[Array, "B T S"]:
    queries, keys = q.shape[1], k.shape[1]
    scores = scale * jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += jnp.broadcast_to(bias, scores.shape).astype(jnp.float32)
    if causal:
        scores = jnp.where(jnp.tri(queries, keys, keys - queries, bool), scores, -jnp.inf)
    if key_mask is not None:
        scores = jnp.where(key_mask[:, None, None], scores, -jnp.inf)
    peak = scores.max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - lax.stop_gradient(peak))
    total = weights.sum(-1, keepdims=True)
    return (weights / jnp.where(total == 0, 1, total)).mean(1).astype(q.dtype)


def attention_token_moments(
    weights: Float[Array, "*batch rows columns S"],
) -> tuple[Float[Array, "*batch S"], Float[Array, "*batch S 2"]]:
    """How much a grid of queries attends to each key, and from which (row, column) on average.

    Returns `(mass, centroid)` in float32. The centroid is (0, 0) where the mass is at most 1e-8.
    """
    Checks("attention_token_moments").floats("weights", weights, "... rows columns S")
    return _token_moments(weights)


@traced_once
def _token_moments(weights: Array) -> tuple[Array, Array]:
    weights = weights.astype(jnp.float32)
    mass = weights.sum((-3, -2))
    cells = jnp.moveaxis(jnp.indices(weights.shape[-3:-1], jnp.float32), 0, -1)
    moments = jnp.einsum("...yxs,yxc->...sc", weights, cells, precision="highest")
    heavy = mass[..., None] > 1e-8
    return mass, jnp.where(heavy, moments / jnp.where(heavy, mass[..., None], 1), 0)
