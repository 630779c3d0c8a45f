"""Flash attention in plain JAX: a loop over tiles of queries around a loop over the keys they see.

Tiles are read from the operands where they lie, so nothing the size of a cache is ever copied.
A CPU reads the inner loop's length from the bounds. A GPU would make the host wait for that, so an
accelerator takes one loop of fixed length where it can, over all tiles that the static band allows.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from brojax._attention_spec import Scoring, Visibility
from brojax._target import target
from brojax.ops import _cpu
from brojax.ops._attention import _tiles
from brojax.ops._attention._tiles import Tile
from brojax.ops._vjp import sum_to_shape
from brojax.sharding import vary_like

Carry = TypeVar("Carry")

_QUERIES, _KEYS, _SUMS = "B T H D", "B S Hkv D", "B H T D"
_BIAS_AXES = {"bias": "B H T S", "row_bias": "B H T rows", "column_bias": "B H T columns"}


def forward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    visibility: Visibility,
    scoring: Scoring,
    *,
    span: int | None = None,
) -> tuple[Float[Array, "B T H D"], Float[Array, "B H T"]]:
    """The output and each query's log-sum-exp. Both are 0 for a query that sees nothing."""
    walk = _Walk(q, k, visibility, scoring, span)

    def attend(tile: Tile, queries: Array, running: tuple) -> tuple:
        def take_in(tile: Tile, visible: Array, running: tuple) -> tuple:
            peak, total, weighted = running
            scores, _ = walk.scores(tile, visible, queries, _read(tile, k, _KEYS))
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            weighted = decay * weighted + _weigh_keys(
                weights, _seen(_read(tile, v, _KEYS), visible)
            )
            return new_peak, total, weighted

        return walk.over_keys(tile, take_in, running, once=walk.is_fixed)

    def resume(tile: Tile, running: tuple) -> tuple:
        parts = tuple(tile.read(x, _SUMS) for x in running)
        parts = attend(tile, _read(tile, q, _QUERIES), parts)
        return tuple(tile.write(x, _SUMS, part) for x, part in zip(running, parts, strict=True))

    def complete(tile: Tile, results: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = _read(tile, q, _QUERIES)
        out, lse = _normalised(*attend(tile, queries, _empty_sums(queries.shape)))
        return (
            tile.write(results[0], _QUERIES, out.swapaxes(1, 2)),
            tile.write(results[1], "B H T", lse[..., 0]),
        )

    batch, queries, heads, size = q.shape
    if walk.is_fixed:
        sums = walk.over_queries(resume, _empty_sums((batch, heads, queries, size)))
        out, lse = _normalised(*sums)
        return out.swapaxes(1, 2).astype(q.dtype), lse[..., 0]
    lse = jnp.zeros((batch, heads, queries), jnp.float32)
    return walk.over_queries(complete, (jnp.zeros(q.shape, q.dtype), lse))


def _empty_sums(shape: tuple[int, ...]) -> tuple[Array, Array, Float[Array, "B H T D"]]:
    """Each query's greatest score, sum of weights and weighted sum of values, before any key."""
    total = jnp.zeros((*shape[:-1], 1), jnp.float32)
    # A finite first peak keeps -inf minus -inf out of a row that sees nothing.
    return total + jnp.finfo(jnp.float32).min, total, jnp.zeros(shape, jnp.float32)


def _normalised(peak: Array, total: Array, weighted: Array) -> tuple[Array, Array]:
    blind = total == 0
    return weighted / jnp.where(blind, 1, total), jnp.where(blind, 0, peak + jnp.log(total))


def backward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    visibility: Visibility,
    scoring: Scoring,
    out: Float[Array, "B T H D"],
    lse: Float[Array, "B H T"],
    g: Float[Array, "B T H D"],
    *,
    span: int | None = None,
) -> tuple[Array, Array, Array, Scoring]:
    """`(dq, dk, dv, dscoring)`, from weights that are recomputed a tile at a time."""
    walk = _Walk(q, k, visibility, scoring, span)
    # Or XLA clears every layer's sums at the start of the step, and holds them all.
    zero, g = lax.optimization_barrier((jnp.float32(0), g))

    def differentiate(tile: Tile, grads: tuple) -> tuple:
        queries, dout = _read(tile, q, _QUERIES), _read(tile, g, _QUERIES)
        tile_lse = tile.read(lse, "B H T")[..., None]
        # Σ P·dP over all keys is g·out, which needs no pass over them.
        mean_dweight = (_read(tile, out, _QUERIES).astype(jnp.float32) * dout).sum(-1)[..., None]

        def take_in(tile: Tile, visible: Array, grads: tuple) -> tuple:
            dqueries, dk, dv, dscoring = grads
            keys, values = _read(tile, k, _KEYS), _read(tile, v, _KEYS)
            scores, slope = walk.scores(tile, visible, queries, keys)
            weights = jnp.exp(scores - tile_lse)
            dscores = weights * (_products(dout, values) - mean_dweight)
            # Products with a hidden slot may have overflowed, and 0·inf is not 0.
            dproducts = jnp.where(weights == 0, 0, dscores * slope)
            seeing, dseeing = (_seen(x, visible, across=-1) for x in (queries, dout))
            return (
                dqueries + _weigh_keys(dproducts, _seen(keys, visible)),
                tile.add(dk, _KEYS, _weigh_queries(dproducts, seeing, keys.shape[1])),
                tile.add(dv, _KEYS, _weigh_queries(weights, dseeing, keys.shape[1])),
                _add_bias_gradients(tile, dscoring, dscores),
            )

        dq, *others = grads
        start = (jnp.zeros(queries.shape, jnp.float32), *others)
        dqueries, *others = walk.over_keys(tile, take_in, start, once=True)
        return tile.add(dq, _QUERIES, dqueries.swapaxes(1, 2)), *others

    sums = jax.tree.map(lambda x: jnp.full(x.shape, zero), (k, v, scoring))
    dq = jnp.full(q.shape, zero, jnp.float32 if walk.is_fixed else q.dtype)
    grads = walk.over_queries(differentiate, (dq, *sums))
    return jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads, (q, k, v, scoring))


class _Walk:
    """The two loops and the scores, which the forward and the backward share."""

    def __init__(
        self, q: Array, k: Array, visibility: Visibility, scoring: Scoring, span: int | None
    ) -> None:
        self.q, self.k, self.visibility, self.scoring = q, k, visibility, scoring
        # A tile of keys holds whole rows of their grid.
        self.columns = 1 if scoring.column_bias is None else scoring.column_bias.shape[-1]
        self.is_fixed = _tiles.suits_a_fixed_walk(q.shape[1], k.shape[1], visibility.band)
        if self.is_fixed:
            shape = _tiles.large_tile_shape(q.shape, k.shape, visibility.band)
        else:
            shape = _tiles.tile_shape(q.shape, k.shape, span)
        self.shape = shape._replace(keys=math.ceil(shape.keys / self.columns) * self.columns)

    def over_queries(self, visit: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
        """A fixed walk visits a tile of queries several times: once for each tile of its keys."""
        batch, queries, heads, _ = self.q.shape
        shape, key_heads = self.shape, self.k.shape[2]
        tile_heads = shape.key_heads * (heads // key_heads)
        head_steps, query_steps = heads // tile_heads, math.ceil(queries / shape.queries)
        if self.is_fixed:
            pairs = _tiles.visits(shape, queries, self.k.shape[1], self.visibility.band)
            visits, query_steps = np.array(pairs, np.int32), len(pairs)

        def step(index: Array, carry: Carry) -> Carry:
            index, t = _divmod(index, query_steps)
            t, key_step = lax.dynamic_index_in_dim(visits, t, 0, False) if self.is_fixed else (t, 0)
            b, h = _divmod(index, head_steps)
            ranges = {
                "B": (b * shape.batch, shape.batch),
                "H": (h * tile_heads, tile_heads),
                "Hkv": (h * shape.key_heads, shape.key_heads),
                "T": (jnp.minimum(t * shape.queries, queries - shape.queries), shape.queries),
                # The last tile is moved back to fit. Its queries before this start are repeats.
                "new": (t * shape.queries, shape.queries),
                "key step": (key_step, 1),
            }
            return visit(Tile(ranges), carry)

        steps = batch // shape.batch * head_steps * query_steps
        count = np.int32 if self.is_fixed else jnp.int32  # JAX sees a fixed length in NumPy's.
        return lax.fori_loop(count(0), count(steps), step, vary_like(carry, self.q))

    def over_keys(
        self,
        tile: Tile,
        visit: Callable[[Tile, Array, Carry], Carry],
        carry: Carry,
        once: bool = False,
    ) -> Carry:
        """Visit the keys between the tile's bounds. With `once`, repeated queries see nothing."""
        visibility, keys, size = self.visibility, self.k.shape[1], self.shape.keys
        first, last = tile.read(visibility.first, "B T"), tile.read(visibility.last, "B T")
        if once:
            last = jnp.where(tile.indices("T") >= tile.ranges["new"][0], last, -1)
        lowest = jnp.where(first <= last, first, keys).min() // self.columns * self.columns
        highest = jnp.where(first <= last, last, -1).max()

        def step(index: Array, carry: Carry) -> Carry:
            new = lowest + index * size
            start = jnp.minimum(new, keys - size)
            here = tile.along(S=(start, size), rows=(start // self.columns, size // self.columns))
            key = here.indices("S")
            visible = (jnp.maximum(first, new)[..., None] <= key) & (key <= last[..., None])
            if visibility.key_mask is not None:
                visible &= here.read(visibility.key_mask, "B S")[:, None]
            if (ids := visibility.segment_ids) is not None:
                visible &= here.read(ids, "B T")[..., None] == here.read(ids, "B S")[:, None]
            return visit(here, visible[:, None], carry)

        if self.is_fixed:
            return step(tile.ranges["key step"][0], carry)
        steps = (highest - lowest + size) // size
        return lax.fori_loop(jnp.int32(0), steps, step, vary_like(carry, self.q))

    def scores(
        self, tile: Tile, visible: Array, queries: Array, keys: Array
    ) -> tuple[Float[Array, "B H T S"], Array | float]:
        """The scores, -inf where hidden, and their derivative with respect to q·k."""
        scoring = self.scoring
        scores = _products(queries, keys) * scoring.scale
        slope: Array | float = scoring.scale
        if scoring.softcap is not None:
            squashed = jnp.tanh(scores / scoring.softcap)
            scores, slope = scoring.softcap * squashed, slope * (1 - squashed**2)
        biases = {name: tile.read(x, _BIAS_AXES[name]) for name, x in _biases(scoring).items()}
        if "bias" in biases:
            scores += biases["bias"].astype(jnp.float32)
        if "row_bias" in biases:
            # With the keys flat, XLA would divide each index by the grid's width, unvectorised.
            scores, visible = (_as_grid(x, self.columns) for x in (scores, visible))
            scores += biases["row_bias"][..., None] + biases["column_bias"][..., None, :]
        scores = _cpu.stored(jnp.where(visible, scores, -jnp.inf))
        return scores.reshape(*queries.shape[:-1], -1), slope


def _read(tile: Tile, x: Array, axes: str) -> Float[Array, "B heads tokens D"]:
    """A tile of q, k or v with its heads first, in the dtype that this device multiplies best."""
    if not target().is_cpu:
        # With the heads as an axis of their own, XLA would transpose all of x before the loop.
        batch, tokens, heads, _ = axes.split()
        start, count = (n * x.shape[3] for n in tile.ranges[heads])
        part = tile.along(HD=(start, count)).read(lax.collapse(x, 2), f"{batch} {tokens} HD")
        return part.reshape(*part.shape[:2], -1, x.shape[3]).swapaxes(1, 2)
    part = tile.read(x, axes).swapaxes(1, 2).astype(jnp.float32)
    return _cpu.stored(part.reshape(-1, part.shape[-1])).reshape(part.shape)


def _seen(x: Float[Array, "B heads tokens D"], visible: Array, across: int = -2) -> Array:
    """Zeros for tokens in no visible pair. A fixed walk reads many, and they may hold NaN."""
    return x if target().is_cpu else jnp.where(visible.any(across)[..., None], x, 0)


def _as_grid(x: Shaped[Array, "B H T S"], columns: int) -> Shaped[Array, "B H T rows columns"]:
    return x.reshape(*x.shape[:-1], -1, columns)


def _divmod(index: Array, count: int) -> tuple[Array, Array]:
    """Without the steps that `divmod` spends on negative numbers."""
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))


def _biases(scoring: Scoring) -> dict[str, Array]:
    return {name: x for name in _BIAS_AXES if (x := getattr(scoring, name)) is not None}


def _add_bias_gradients(tile: Tile, dscoring: Scoring, dscores: Array) -> Scoring:
    parts = {}
    if dscoring.bias is not None:
        parts["bias"] = sum_to_shape(dscores, tile.read(dscoring.bias, _BIAS_AXES["bias"]).shape)
    if dscoring.column_bias is not None:
        grid = _as_grid(dscores, dscoring.column_bias.shape[-1])
        parts |= {"row_bias": grid.sum(-1), "column_bias": grid.sum(-2)}
    sums: dict[str, Any] = {
        n: tile.add(x, _BIAS_AXES[n], parts[n]) for n, x in _biases(dscoring).items()
    }
    return dataclasses.replace(dscoring, **sums)


def _products(
    queries: Float[Array, "B H T D"], keys: Float[Array, "B Hkv S D"]
) -> Float[Array, "B H T S"]:
    products = _einsum("bhtd,bhsd->bhts", _stack_groups(queries, keys.shape[1]), keys)
    return products.reshape(*queries.shape[:-1], -1)


def _weigh_keys(
    weights: Float[Array, "B H T S"], keys: Float[Array, "B Hkv S D"]
) -> Float[Array, "B H T D"]:
    sums = _einsum("bhts,bhsd->bhtd", _stack_groups(weights, keys.shape[1]), keys)
    return sums.reshape(*weights.shape[:-1], -1)


def _weigh_queries(
    weights: Float[Array, "B H T S"], queries: Float[Array, "B H T D"], key_heads: int
) -> Float[Array, "B S Hkv D"]:
    stacked = (_stack_groups(x, key_heads) for x in (weights, queries))
    return _einsum("bhts,bhtd->bshd", *stacked)


def _stack_groups(x: Float[Array, "B H T n"], key_heads: int) -> Float[Array, "B Hkv rows n"]:
    """The query heads of a group become rows of one matrix, so their key head is read once."""
    return x.reshape(x.shape[0], key_heads, -1, x.shape[-1])


def _einsum(formula: str, a: Array, b: Array) -> Array:
    return jnp.einsum(formula, a.astype(b.dtype), b, preferred_element_type=jnp.float32)
