"""Writing to a key-value cache of fixed size, and attending to its filled part."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from brojax._attention_spec import Scoring
from brojax._target import target
from brojax.ops._attention import _visibility
from brojax.ops._attention._core import attend
from brojax.ops._attention._operands import (
    Scale,
    checked_heads,
    checked_options,
    fold_scale,
    traced_once,
)
from brojax.ops._checks import Checks
from brojax.ops._implementation import Implementation

Lengths = Int[Array, " B"] | Int[Array, ""] | int


def decode_attention(
    q: Float[Array, "B T H D"],
    k_cache: Float[Array, "B S Hkv D"],
    v_cache: Float[Array, "B S Hkv Dv"],
    lengths: Lengths,
    *,
    scale: Scale = None,
    key_mask: Shaped[Array, "B S"] | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " H"] | None = None,
    alibi_slopes: Float[Array, " H"] | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Causal `attention` of the T newest tokens over the cache's filled part.

        k_cache, v_cache = kv_cache_append(k_cache, v_cache, k, v, lengths)
        out = decode_attention(q, k_cache, v_cache, lengths + T)

    Args:
        lengths: how many slots are filled, the T new ones included. The rest may hold any finite
            values.
        key_mask: hides further slots, such as left padding. It does not move the queries.
    """
    check = Checks("decode_attention")
    check.floats("q", q, "B T H D")
    _check_caches(check, k_cache, v_cache)
    check.same_dtype(q=q, k_cache=k_cache, v_cache=v_cache)
    options = checked_heads(check, "k_cache", sinks=sinks, alibi_slopes=alibi_slopes)
    _check_lengths(check, lengths, check.sizes["T"], check.sizes["S"])
    check.shape("key_mask", key_mask, "B S")
    options |= checked_options(check, scale, implementation, window=window, softcap=softcap)
    operands = q, k_cache, v_cache, lengths, key_mask
    return _decode_attention(*operands, return_lse=bool(return_lse), **options)


@traced_once
def _decode_attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array,
    key_mask: Array | None,
    *,
    scale: Scale,
    softcap: float | None,
    window: int | None,
    **options: Any,
) -> Any:
    positions = _visibility.newest_positions(lengths, *q.shape[:2])
    visibility = _visibility.around(
        positions, k.shape[1], causal=True, window=window, key_mask=key_mask
    )
    q, scale = fold_scale(q, scale)
    operands = (q, k, v, visibility, Scoring(scale, softcap))
    return attend("decode_attention", *operands, span=window, cached=True, **options)


def kv_cache_append(
    k_cache: Float[Array, "B S Hkv D"],
    v_cache: Float[Array, "B S Hkv Dv"],
    k: Float[Array, "B T Hkv D"],
    v: Float[Array, "B T Hkv Dv"],
    lengths: Lengths,
) -> tuple[Float[Array, "B S Hkv D"], Float[Array, "B S Hkv Dv"]]:
    """Return the caches with k and v in slots `lengths` to `lengths + T`.

    `lengths` counts the slots that are filled before the write. The write is in place inside a
    jitted loop, or where the caches are donated. Under `jit`, where `lengths` cannot be checked,
    tokens that fall outside the cache are dropped, and never replace earlier ones.
    """
    check = Checks("kv_cache_append")
    _check_caches(check, k_cache, v_cache)
    check.floats("k", k, "B T Hkv D")
    check.floats("v", v, "B T Hkv Dv")
    check.same_dtype(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    _check_lengths(check, lengths, 0, check.sizes["S"] - check.sizes["T"])
    return _append(k_cache, k, lengths), _append(v_cache, v, lengths)


@traced_once
def _append(cache: Array, new: Array, lengths: Array) -> Array:
    def write_row(cache: Array, new: Array, slots: Array) -> Array:
        return cache.at[slots].set(
            new,
            mode="drop",
            indices_are_sorted=True,
            unique_indices=True,
            wrap_negative_indices=False,
        )

    batch, count = new.shape[:2]
    slots = _visibility.newest_positions(lengths, batch, count) + count
    if target().platform == "gpu" and slots.size == 1:  # XLA takes three launches for one slot.
        new, slots = jnp.repeat(new, 2, 1), slots + np.array([[0, cache.shape[1]]], np.int32)
    return jax.vmap(write_row)(cache, new, slots)


def _check_caches(check: Checks, k_cache: Array, v_cache: Array) -> None:
    check.floats("k_cache", k_cache, "B S Hkv D")
    check.floats("v_cache", v_cache, "B S Hkv Dv")


def _check_lengths(check: Checks, lengths: Lengths, lowest: int, highest: int) -> None:
    check.integers("lengths", lengths, "B" if np.ndim(lengths) else "")
    new, slots = check.sizes["T"], check.sizes["S"]
    if jax.export.is_symbolic_dim(new) or jax.export.is_symbolic_dim(slots):
        return
    check.require(new <= slots, "k_cache", f"has {slots} slots", f"room for the {new} new tokens")
    needs = f"values in [{lowest}, {highest}], for {new} new tokens and {slots} slots"
    check.values("lengths", lengths, lambda x: (x >= lowest) & (x <= highest), needs)
