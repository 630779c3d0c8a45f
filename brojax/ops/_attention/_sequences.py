"""Attention over a batch of sequences, and over sequences laid end to end."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from brojax._attention_spec import Band, Longest, Scoring
from brojax.ops._attention import _visibility
from brojax.ops._attention._core import attend
from brojax.ops._attention._dropout import checked_dropout
from brojax.ops._attention._operands import (
    Scale,
    checked_heads,
    checked_options,
    fold_scale,
    traced_once,
)
from brojax.ops._checks import Checks, is_concrete
from brojax.ops._implementation import Implementation


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    *,
    scale: Scale = None,
    causal: bool = False,
    window: int | None = None,
    key_mask: Shaped[Array, "B S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    mask: Bool[Array, "..."] | None = None,
    bias: Float[Array, "..."] | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " H"] | None = None,
    alibi_slopes: Float[Array, " H"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`softmax(softcap(scale·q·k) + bias)·v` over the visible keys, in memory linear in T and S.

    The last query lines up with the last key. Three queries see five keys like this:

        causal       window=2     both
        1 1 1 0 0    0 1 1 1 0    0 1 1 0 0
        1 1 1 1 0    0 0 1 1 1    0 0 1 1 0
        1 1 1 1 1    0 0 0 1 1    0 0 0 1 1

    The output is `[B, T, H, Dv]`. A query that sees no key gives zeros. The backward saves the
    inputs, the output and the log-sum-exps, and recomputes the weights.

    Args:
        q: query head h reads key head `h // (H / Hkv)`.
        scale: `1/√D` by default.
        window: a query sees the keys that are fewer than this many positions away.
        key_mask: True keeps a key. It never zeroes a query's row.
        segment_ids: a query sees the keys whose id equals its own. Needs T = S.
        mask: True keeps a pair. It broadcasts to `[B, H, T, S]`, as `bias` does. Blocks that it
            hides whole are skipped by the kernels and on a CPU.
        softcap: scores become `softcap·tanh(score/softcap)` before the bias is added.
        sinks: for each head, one more score in the softmax, whose value is zero.
        alibi_slopes: each head's scores fall by its slope for each position between query and key.
        dropout_rate: the share of the weights that `dropout_key` zeroes. It runs on XLA.
        return_lse: return `(out, lse)`, with the log-sum-exp of each query's scores and its sink:
            `[B, H, T]` in float32, and -inf where there are none.
        implementation: `"pallas"` or `"xla"`. None takes Pallas wherever it can serve the call.
    """
    check = Checks("attention")
    check.floats("q", q, "B T H D")
    check.floats("k", k, "B S Hkv D")
    check.floats("v", v, "B S Hkv Dv")
    check.same_dtype(q=q, k=k, v=v)
    options = checked_heads(check, "k", sinks=sinks, alibi_slopes=alibi_slopes)
    batch, queries, heads, keys = (check.sizes[axis] for axis in "BTHS")
    check.shape("key_mask", key_mask, "B S")
    check.integers("segment_ids", segment_ids, "B T")
    check.require(
        segment_ids is None or queries == keys,
        "segment_ids",
        f"is given for {queries} queries and {keys} keys",
        "as many of one as of the other",
    )
    check.booleans("mask", mask, "to be boolean; pass numbers that add to the scores as bias")
    check.floats("bias", bias)
    for name, x in ("mask", mask), ("bias", bias):
        check.broadcasts(name, x, (batch, heads, queries, keys))
    options |= checked_options(check, scale, implementation, window=window, softcap=softcap)
    options |= checked_dropout(check, dropout_rate, dropout_key) | {"return_lse": bool(return_lse)}
    masks = {"key_mask": key_mask, "segment_ids": segment_ids, "mask": mask}
    return _attention(q, k, v, bias, masks, causal=bool(causal), **options)


@traced_once
def _attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    masks: dict[str, Any],
    *,
    scale: Scale,
    softcap: float | None,
    causal: bool,
    window: int | None,
    **options: Any,
) -> Any:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    bias, mask = jax.tree.map(lambda x: x[(None,) * (4 - x.ndim)], (bias, masks["mask"]))
    masks = masks | {"mask": mask, "causal": causal, "window": window}
    positions = _visibility.newest_positions(keys, batch, queries)
    visibility = _visibility.around(positions, keys, start=keys - queries, **masks)
    q, scale = fold_scale(q, scale)
    span = window or (keys - queries // 2 if causal else None)
    scoring = Scoring(scale, softcap, bias)
    return attend("attention", q, k, v, visibility, scoring, span=span, **options)


def varlen_attention(
    q: Float[Array, "T H D"],
    k: Float[Array, "S Hkv D"],
    v: Float[Array, "S Hkv Dv"],
    cu_seqlens_q: Int[Array, " bounds"],
    cu_seqlens_k: Int[Array, " bounds"],
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: Scale = None,
    causal: bool = False,
    sinks: Float[Array, " H"] | None = None,
    alibi_slopes: Float[Array, " H"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`attention` within each of N sequences, of which number n owns rows `cu[n]` to `cu[n + 1]`.

        cu = jnp.array([0, 3, 3, 8])  # Three, no and five tokens. Rows from 8 on give zeros.
        out = varlen_attention(q, k, v, cu, cu, causal=True)

    The offsets may be traced: new values compile nothing. The maxima are upper bounds on the
    lengths, which guide the tiles and change no result. The output is `[T, H, Dv]`, and the
    log-sum-exp `[H, T]`.
    """
    check = Checks("varlen_attention")
    check.floats("q", q, "T H D")
    check.floats("k", k, "S Hkv D")
    check.floats("v", v, "S Hkv Dv")
    check.same_dtype(q=q, k=k, v=v)
    options = checked_heads(check, "k", sinks=sinks, alibi_slopes=alibi_slopes)
    _check_offsets(check, "q", cu_seqlens_q, q.shape[0], max_seqlen_q)
    _check_offsets(check, "k", cu_seqlens_k, k.shape[0], max_seqlen_k)
    options |= checked_options(check, scale, implementation, causal=bool(causal))
    options |= checked_dropout(check, dropout_rate, dropout_key) | {"return_lse": bool(return_lse)}
    keys = 2**30 if jax.export.is_symbolic_dim(k.shape[0]) else len(k)
    length = keys / max(len(cu_seqlens_k) - 1, 1) if max_seqlen_k is None else max_seqlen_k
    # A power of two, so that each new maximum is not a new trace.
    span = 2 ** math.ceil(math.log2(max(length, 1)))
    band = Band()
    if cu_seqlens_q is cu_seqlens_k:  # Then a query's row is its position among the keys.
        is_checked = max_seqlen_k is not None and is_concrete(cu_seqlens_k)
        reach = span - 1 if is_checked or isinstance(max_seqlen_k, Longest) else None
        band = Band(reach, 0 if causal else reach, start=0)
    return _varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, span=span, band=band, **options)


def _check_offsets(check: Checks, side: str, offsets: Array, total: int, most: int | None) -> None:
    name = f"cu_seqlens_{side}"
    check.integers(name, offsets, "N+1")
    check.require(len(offsets), name, "is empty", "one offset more than there are sequences")
    check.at_least(f"max_seqlen_{side}", most, 0)
    if not jax.export.is_symbolic_dim(total):
        check.values(name, offsets, lambda x: (x >= 0) & (x <= total), f"offsets in [0, {total}]")
    if is_concrete(offsets):
        lengths = np.diff(np.asarray(offsets, np.int64))
        shortest, longest = lengths.min(initial=0), lengths.max(initial=0)
        check.require(shortest >= 0, name, f"falls by {-shortest}", "offsets that never fall")
        check.require(
            most is None or longest <= most,
            name,
            f"has a sequence of {longest}",
            f"none over max_seqlen_{side}, {most}",
        )


@traced_once
def _varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    scale: Scale,
    causal: bool,
    band: Band,
    **options: Any,
) -> Any:
    offsets = cu_seqlens_q, cu_seqlens_k
    visibility = _visibility.packed(*offsets, q.shape[0], k.shape[0], causal=causal, band=band)
    q, scale = fold_scale(q, scale)
    operands = (q[None], k[None], v[None], visibility, Scoring(scale))
    return jax.tree.map(lambda x: x[0], attend("varlen_attention", *operands, **options))
