"""Reduces each kind of mask to a first and a last visible key per query."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from brojax._attention_spec import Band, Visibility
from brojax.ops._checks import as_mask

_FURTHEST = 2**30  # A position plus this still fits in 32 bits.


def around(
    positions: Int[Array, "B T"],
    keys: int,
    *,
    start: int | None = None,
    causal: bool = False,
    window: int | None = None,
    key_mask: Shaped[Array, "B S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    mask: Bool[Array, "#B #H #T #S"] | None = None,
) -> Visibility:
    """What queries at these consecutive positions see. `start` is the first, if it is static."""
    reach = None if window is None else min(window, _FURTHEST) - 1
    first, last = jnp.zeros_like(positions), jnp.full_like(positions, keys - 1)
    if segment_ids is not None and not jax.export.is_symbolic_dim(keys):  # JAX cannot search those.
        first, last = jax.vmap(_segment_ends)(segment_ids)
    if causal:
        last = jnp.minimum(last, positions)
    if reach is not None:
        first, last = jnp.maximum(first, positions - reach), jnp.minimum(last, positions + reach)
    if key_mask is not None:
        # Padding at either end then lies outside the bounds, where no tile is visited.
        key_mask, key = as_mask(key_mask), jnp.arange(keys, dtype=jnp.int32)[None]
        first = jnp.maximum(first, jnp.where(key_mask, key, keys).min(1, initial=keys)[:, None])
        last = jnp.minimum(last, jnp.where(key_mask, key, -1).max(1, initial=-1)[:, None])
    is_tight = start is not None and segment_ids is None and mask is None
    band = Band(reach, 0 if causal else reach, start, is_tight)
    return Visibility(first, last, key_mask, segment_ids, band, positions, mask)


def newest_positions(
    lengths: Int[Array, "#B"] | Int[Array, ""] | int, batch: int, count: int
) -> Int[Array, "B T"]:
    """The last `count` positions of rows of these lengths."""
    ends = jnp.asarray(lengths, jnp.int32).reshape(-1, 1)
    return jnp.broadcast_to(ends + jnp.arange(-count, 0, dtype=jnp.int32)[None], (batch, count))


def packed(
    cu_seqlens_q: Int[Array, " bounds"],
    cu_seqlens_k: Int[Array, " bounds"],
    queries: int,
    keys: int,
    *,
    causal: bool,
    band: Band = Band(),
) -> Visibility:
    """What the queries of sequences laid end to end see, as a batch of one."""
    query_ends, key_ends = cu_seqlens_q.astype(jnp.int32), cu_seqlens_k.astype(jnp.int32)
    row = jnp.arange(queries, dtype=jnp.int32)
    end = jnp.searchsorted(query_ends, row, side="right")
    in_a_sequence = (end > 0) & (end < len(query_ends))
    first, last = key_ends[end - 1], key_ends[end] - 1
    positions = last - (query_ends[end] - 1 - row)
    last = jnp.where(in_a_sequence, jnp.minimum(positions if causal else last, keys - 1), -1)
    return Visibility(jnp.maximum(first, 0)[None], last[None], band=band, positions=positions[None])


def _segment_ends(ids: Int[Array, " T"]) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """The first and the last index that holds each token's id."""
    ordered, order = jax.lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32))
    left, right = (jnp.searchsorted(ordered, ids, side=side) for side in ("left", "right"))
    return order[left], order[right - 1]
