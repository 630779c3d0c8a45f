"""Drawing tokens from logits."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from brojax.ops._checks import Checks
from brojax.sharding import on_auto_axes


def sample_logits(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch V"],
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Int[Array, "*batch"]:
    """Draw one id from each `p = softmax(logits / temperature)`. Temperature 0 is argmax.

    Of the `top_k` likeliest ids, the fewest whose p sums to `top_p` are kept, and at least one.
    Ties go to the lower id. p is not renormalised between the two cuts.
    """
    check = Checks("sample_logits")
    check.floats("logits", logits, "... V")
    size = check.sizes["V"]
    check.require(size > 0, "logits", "has an empty last axis", "at least one entry")
    check.at_least("temperature", temperature, 0)
    check.at_least("top_k", top_k, 1)
    check.at_least("top_p", top_p, 0)

    logits = jnp.asarray(logits, jnp.float32)

    def sample(key: PRNGKeyArray, logits: Array) -> Array:
        categorical = functools.partial(jax.random.categorical, key)
        return draw(categorical, logits, temperature=temperature, top_k=top_k, top_p=top_p)

    return on_auto_axes(sample, key, logits, like=logits)


def keep_top_k(logits: Float[Array, "*batch V"], top_k: int | None) -> Float[Array, "*batch V"]:
    """Top-k as transformers cuts: ties stay, and a softmax of the result is renormalised."""
    if top_k is None or top_k >= logits.shape[-1]:
        return logits
    return jnp.where(logits >= lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)


def draw(
    categorical: Callable[[Float[Array, "*batch n"]], Int[Array, "*batch"]],
    logits: Float[Array, "*batch V"],
    *,
    temperature: float,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Int[Array, "*batch"]:
    """`min_p` cuts last: it drops the ids whose p is below that share of the greatest."""
    size = logits.shape[-1]
    if temperature == 0:
        return lax.argmax(logits, logits.ndim - 1, jnp.int32)
    logits = (logits - logits.max(-1, keepdims=True)) / temperature

    def among(kept: Array) -> Array:
        return categorical(jnp.where(kept < math.log(min_p), -jnp.inf, kept) if min_p else kept)

    if top_k is None and top_p >= 1:
        return among(logits).astype(jnp.int32)

    ranked, ids = lax.top_k(logits, min(top_k or size, size))
    if top_p < 1:
        p = jnp.exp(ranked - jax.nn.logsumexp(logits, -1, keepdims=True))
        needed = (p.cumsum(-1) < top_p).sum(-1, keepdims=True) + 1
        ranked = jnp.where(jnp.arange(ranked.shape[-1]) < needed, ranked, -jnp.inf)
    return jnp.take_along_axis(ids, among(ranked)[..., None], -1)[..., 0]
