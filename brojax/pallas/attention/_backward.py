"""The backward, as one kernel for each side's gradients, so that none needs atomics."""

import dataclasses
import functools

import jax
from jaxtyping import Array, Float

from brojax._attention_spec import Scoring, Visibility
from brojax.pallas._padding import crop
from brojax.pallas.attention._dbias import bias_gradient, slope_gradient
from brojax.pallas.attention._dkv import key_gradients
from brojax.pallas.attention._dq import query_gradients
from brojax.pallas.attention._problem import prepare, with_cotangents


@functools.partial(jax.jit, static_argnames="span")
def backward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    visibility: Visibility,
    scoring: Scoring,
    out: Float[Array, "B T H Dv"],
    lse: Float[Array, "B H T"],
    g: Float[Array, "B T H Dv"],
    dlse: Float[Array, "B H T"] | None = None,
    *,
    span: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, Scoring]:
    """The gradients of q, k, v and `scoring`. jit drops a kernel whose results go unused."""
    problem = with_cotangents(prepare(q, k, v, visibility, scoring, span), out, lse, g, dlse)
    of_queries, of_keys = query_gradients(problem), key_gradients(problem)
    dscoring = scoring
    if scoring.bias is not None:
        dbias = bias_gradient(problem)[..., : scoring.bias.shape[2], : scoring.bias.shape[3]]
        dscoring = dataclasses.replace(dscoring, bias=dbias)
    if scoring.slopes is not None:
        dscoring = dataclasses.replace(dscoring, slopes=slope_gradient(problem))
    if scoring.row_bias is not None and scoring.column_bias is not None:
        both, rows = of_queries["grid_bias"], scoring.row_bias.shape[-1]
        dscoring = dataclasses.replace(
            dscoring,
            row_bias=crop(both, scoring.row_bias),
            column_bias=crop(both[..., rows:], scoring.column_bias),
        )
    dscoring = jax.tree.map(lambda grad, x: grad.astype(x.dtype), dscoring, scoring)
    return crop(of_queries["q"], q), crop(of_keys["k"], k), crop(of_keys["v"], v), dscoring
