"""Attention over a batch of sequences, and over sequences laid end to end."""

import math
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from brojax._attention_spec import Band, Longest, Scoring
from brojax.ops._attention import _visibility
from brojax.ops._attention._core import attend
from brojax.ops._attention._operands import (
    Scale,
    check_heads,
    checked_options,
    fold_scale,
    traced_once,
)
from brojax.ops._checks import Checks, is_concrete
from brojax.ops._implementation import Implementation


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    *,
    scale: Scale = None,
    causal: bool = False,
    window: int | None = None,
    key_mask: Shaped[Array, "B S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    bias: Float[Array, "..."] | None = None,
    softcap: float | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "B T H D"]:
    """`softmax(softcap(scale·q·k) + bias)·v` over the visible keys, in memory linear in T and S.

    The last query lines up with the last key. Three queries see five keys like this:

        causal       window=2     both
        1 1 1 0 0    0 1 1 1 0    0 1 1 0 0
        1 1 1 1 0    0 0 1 1 1    0 0 1 1 0
        1 1 1 1 1    0 0 0 1 1    0 0 0 1 1

    A query that sees no key gives zeros. The backward saves the inputs, the output and one
    log-sum-exp per query, and recomputes the weights.

    Args:
        q: query head h reads key head `h // (H / Hkv)`.
        scale: `1/√D` by default.
        window: a query sees the keys that are fewer than this many positions away.
        key_mask: True keeps a key. It never zeroes a query's row.
        segment_ids: a query sees the keys whose id equals its own. Needs T = S.
        softcap: scores become `softcap·tanh(score/softcap)` before the bias is added.
        implementation: `"pallas"` or `"xla"`. None takes Pallas wherever it can serve the call.
    """
    check = Checks("attention")
    check.floats("q", q, "B T H D")
    check.floats("k", k, "B S Hkv D")
    check.floats("v", v, "B S Hkv D")
    check.same_dtype(q=q, k=k, v=v)
    check_heads(check, "k")
    batch, queries, heads, keys = (check.sizes[axis] for axis in "BTHS")
    check.shape("key_mask", key_mask, "B S")
    check.integers("segment_ids", segment_ids, "B T")
    check.require(
        segment_ids is None or queries == keys,
        "segment_ids",
        f"is given for {queries} queries and {keys} keys",
        "as many of one as of the other",
    )
    check.floats("bias", bias)
    check.broadcasts("bias", bias, (batch, heads, queries, keys))
    options = checked_options(check, scale, implementation, window=window, softcap=softcap)
    return _attention(
        q, k, v, bias, causal=bool(causal), key_mask=key_mask, segment_ids=segment_ids, **options
    )


@traced_once
def _attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    *,
    scale: Scale,
    softcap: float | None,
    implementation: Implementation | None,
    **masks: Any,
) -> Array:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    positions = _visibility.newest_positions(keys, batch, queries)
    visibility = _visibility.around(positions, keys, start=keys - queries, **masks)
    q, scale = fold_scale(q, scale)
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)]
    span = masks["window"] or (keys - queries // 2 if masks["causal"] else None)
    return attend(
        "attention", implementation, q, k, v, visibility, Scoring(scale, softcap, bias), span=span
    )


def varlen_attention(
    q: Float[Array, "T H D"],
    k: Float[Array, "S Hkv D"],
    v: Float[Array, "S Hkv D"],
    cu_seqlens_q: Int[Array, " bounds"],
    cu_seqlens_k: Int[Array, " bounds"],
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: Scale = None,
    causal: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "T H D"]:
    """`attention` within each of N sequences, of which number n owns rows `cu[n]` to `cu[n + 1]`.

        cu = jnp.array([0, 3, 3, 8])  # Three, no and five tokens. Rows from 8 on give zeros.
        out = varlen_attention(q, k, v, cu, cu, causal=True)

    The offsets may be traced: new values compile nothing. The maxima are upper bounds on the
    lengths, which guide the tiles and change no result.
    """
    check = Checks("varlen_attention")
    check.floats("q", q, "T H D")
    check.floats("k", k, "S Hkv D")
    check.floats("v", v, "S Hkv D")
    check.same_dtype(q=q, k=k, v=v)
    check_heads(check, "k")
    _check_offsets(check, "q", cu_seqlens_q, len(q), max_seqlen_q)
    _check_offsets(check, "k", cu_seqlens_k, len(k), max_seqlen_k)
    options = checked_options(check, scale, implementation, causal=bool(causal))
    length = len(k) / max(len(cu_seqlens_k) - 1, 1) if max_seqlen_k is None else max_seqlen_k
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
    implementation: Implementation | None,
    span: int,
    **masks: Any,
) -> Array:
    visibility = _visibility.packed(cu_seqlens_q, cu_seqlens_k, len(q), len(k), **masks)
    q, scale = fold_scale(q, scale)
    operands = (q[None], k[None], v[None], visibility, Scoring(scale))
    return attend("varlen_attention", implementation, *operands, span=span)[0]
