"""Decides, before a kernel starts, which blocks of scores it visits and which need a mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from brojax.pallas._tiles import Ref
from brojax.pallas.attention._problem import Problem

PARTLY_VISIBLE, VISIBLE, HIDDEN = range(3)


def classify(problem: Problem, queries: int, keys: int) -> Int[Array, "B query_blocks key_blocks"]:
    """Each block's kind, from the extremes of its queries and keys. In doubt: partly visible."""
    query_blocks = pl.cdiv(problem.q.shape[1], queries)
    key_blocks = pl.cdiv(problem.k.shape[1], keys)

    def by_query(x: jax.Array) -> jax.Array:
        return x[:, : query_blocks * queries].reshape(-1, query_blocks, 1, queries)

    def by_key(x: jax.Array) -> jax.Array:
        return x[:, : key_blocks * keys].reshape(-1, 1, key_blocks, keys)

    first, last = by_query(problem.first), by_query(problem.last)
    start = keys * jnp.arange(key_blocks)[None, None]
    end = start + keys - 1
    sees = first <= last
    some = first.min(-1, where=sees, initial=key_blocks * keys) <= end
    some &= last.max(-1, where=sees, initial=-1) >= start
    every = (first.max(-1) <= start) & (last.min(-1) >= end)
    if problem.key_positions is not None:
        kept = by_key(problem.key_positions) >= 0
        some &= kept.any(-1)
        every &= kept.all(-1)
    if problem.segment_ids is not None:
        ours, theirs = by_query(problem.segment_ids), by_key(problem.segment_ids)
        some &= (ours.min(-1) <= theirs.max(-1)) & (ours.max(-1) >= theirs.min(-1))
        every &= (ours.min(-1) >= theirs.max(-1)) & (ours.max(-1) <= theirs.min(-1))
    return jnp.where(some, jnp.where(every, VISIBLE, PARTLY_VISIBLE), HIDDEN)


class Schedule(NamedTuple):
    """Visit `blocks[..., :count]`, of which the first `masked` need a mask."""

    blocks: Ref
    count: Ref
    masked: Ref

    @classmethod
    def along_last_axis(cls, kinds: jax.Array) -> "Schedule":
        return cls(
            jnp.argsort(kinds, axis=-1, stable=True).astype(jnp.int32),
            (kinds != HIDDEN).sum(-1, dtype=jnp.int32),
            (kinds == PARTLY_VISIBLE).sum(-1, dtype=jnp.int32),
        )

    def read(self, *index: jax.Array) -> "Schedule":
        """Inside a kernel, one row: a ref to its blocks, and its two numbers."""
        return Schedule(self.blocks.at[index], self.count[index], self.masked[index])


def grid(batch: int, heads: int, blocks: int, *, streamed: jax.Array) -> dict[str, int]:
    """The order in which the card starts its blocks. Each streams two operands like `streamed`.

    With heads changing fastest, the long blocks of causal attention all start before the short
    ones. That pays only while every head's stream fits in the L2 cache. CUDA allows more
    than 65535 only along the last axis.
    """
    if blocks <= 65535 and 2 * streamed.nbytes // len(streamed) <= 32 << 20:
        return {"batch": batch, "block": blocks, "head": heads}
    return {"batch": batch, "head": heads, "block": blocks}
