"""Decides, before a kernel starts, which blocks of scores it visits and which need a mask."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from brojax.pallas._layouts import Ref
from brojax.pallas.attention._problem import Problem

PARTLY_VISIBLE, VISIBLE, HIDDEN = range(3)


def classify(
    problem: Problem, queries: int, keys: int
) -> Int[Array, "B #H query_blocks key_blocks"]:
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
    some, every = some[:, None], every[:, None]
    if (mask := problem.mask) is not None:
        (rows, height), (columns, width) = (
            (count, size) if extent > 1 else (1, 1)
            for extent, count, size in zip(
                mask.shape[2:], (query_blocks, key_blocks), (queries, keys), strict=True
            )
        )
        mask = mask[..., : rows * height, : columns * width] != 0
        mask = mask.reshape(*mask.shape[:2], rows, height, columns, width)
        some, every = some & mask.any((3, 5)), every & mask.all((3, 5))
    return _kind(some, every)


def joined(
    kinds: Int[Array, "B #H rows columns"], heads: int
) -> Int[Array, "B #parts rows columns"]:
    """The kinds for a job that visits the same blocks in each of so many neighbouring heads."""
    if kinds.shape[1] == 1:
        return kinds
    kinds = kinds.reshape(len(kinds), -1, heads, *kinds.shape[2:])
    return _kind((kinds != HIDDEN).any(2), (kinds == VISIBLE).all(2))


def _kind(some: jax.Array, every: jax.Array) -> jax.Array:
    return jnp.where(some, jnp.where(every, VISIBLE, PARTLY_VISIBLE), HIDDEN)


class Visits(NamedTuple):
    """Visit `block(i)` for each i below `steps`. The first `masked` need a mask."""

    block: Callable[[jax.Array], jax.Array]
    steps: jax.Array
    masked: jax.Array


class Schedule(NamedTuple):
    """The `Visits` of every block of a kernel's grid."""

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

    def read(self, *index: jax.Array) -> Visits:
        """Inside a kernel, one row. An axis of size 1 serves every index."""
        sizes = self.count.shape
        index = tuple(i if size > 1 else jnp.int32(0) for i, size in zip(index, sizes, strict=True))
        blocks = self.blocks.at[index]
        return Visits(blocks.__getitem__, self.count[index], self.masked[index])


def stretch(problem: Problem, batch: jax.Array, queries: int, keys: int) -> Visits:
    """Inside a kernel, all blocks of keys between the bounds of the first few queries.

    It may visit more than a `Schedule`, but it needs no launch beforehand.
    """
    first, last = (
        functools.reduce(extreme, (bound[batch, i] for i in range(queries)))
        for extreme, bound in ((jnp.minimum, problem.first), (jnp.maximum, problem.last))
    )
    start, end = (lax.div(key, jnp.int32(keys)) for key in (first, last + keys))
    count = jnp.maximum(end - start, 0)
    return Visits(lambda visit: start + visit, count, count)
