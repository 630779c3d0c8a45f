"""Flash attention in plain JAX: a loop over tiles of queries around a loop over the keys they see.

Tiles are read from the operands where they lie, so nothing the size of a cache is ever copied.
A CPU reads the inner loop's length from the bounds. A GPU would make the host wait for that, so an
accelerator takes one loop of fixed length where it can, over all tiles that the static band allows.
For JAX to differentiate the forward, both loops have a fixed length and recompute their rounds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from brojax._attention_spec import Attended, Scoring, Visibility
from brojax._target import target
from brojax.ops import _cpu
from brojax.ops._attention import _tiles
from brojax.ops._attention._dropout import dropped
from brojax.ops._attention._tiles import Tile
from brojax.ops._vjp import is_autodiff, recomputed, sum_to_shape
from brojax.sharding import vary_like

Carry = TypeVar("Carry")

_QUERIES, _KEYS, _SUMS = "B T H D", "B S Hkv D", "B H T D"
_SCORES = "B H T S"
_BIAS_AXES = {
    "bias": _SCORES,
    "row_bias": "B H T rows",
    "column_bias": "B H T columns",
    "slopes": _SCORES,
}


def forward(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv Dv"],
    visibility: Visibility,
    scoring: Scoring,
    *,
    span: int | None = None,
) -> Attended:
    walk = _Walk(q, k, visibility, scoring, span)

    def attend(tile: Tile, running: tuple) -> tuple:
        queries = _read(tile, q, _QUERIES)

        def take_in(tile: Tile, visible: Array, running: tuple) -> tuple:
            peak, total, weighted = running
            scores, _ = walk.scores(tile, visible, queries, _read(tile, k, _KEYS))
            # No result depends on the peak, so none of their derivatives does.
            new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            weights = dropped(weights, visibility.dropout, tile)
            values = _seen(_read(tile, v, _KEYS), visible)
            return new_peak, total, decay * weighted + _weigh_keys(weights, values)

        return walk.over_keys(tile, take_in, running, once=walk.is_fixed)

    def resume(tile: Tile, running: tuple) -> tuple:
        parts = attend(tile, tuple(tile.read(x, _SUMS) for x in running))
        return tuple(tile.write(x, _SUMS, part) for x, part in zip(running, parts, strict=True))

    def finished(peak: Array, total: Array, weighted: Array) -> Attended:
        blind = total == 0
        total = jnp.where(blind, 1, total)
        out = (weighted / total).swapaxes(1, 2).astype(q.dtype)
        top, log_total = jnp.where(blind, -jnp.inf, peak)[..., 0], jnp.log(total)[..., 0]
        attended = Attended.from_parts(out, top, log_total)
        return attended._replace(lost=None) if scoring.bias is None else attended

    def complete(tile: Tile, results: Attended) -> Attended:
        sums = _empty_sums((*(tile.ranges[axis][1] for axis in "BHT"), size))
        parts = recomputed(lambda: finished(*attend(tile, sums)))()
        return jax.tree.map(
            lambda x, part: tile.write(x, _QUERIES if x.ndim == 4 else "B H T", part),
            results,
            parts,
        )

    (batch, queries, heads, _), size = q.shape, v.shape[-1]
    if walk.is_fixed:
        return finished(*walk.over_queries(resume, _empty_sums((batch, heads, queries, size))))
    lse = jnp.zeros((batch, heads, queries), jnp.float32)
    out = jnp.zeros((batch, queries, heads, size), q.dtype)
    order = None
    if queries == 1 and walk.shape.batch not in (1, batch):  # Rows of like lengths share a tile.
        order = jnp.argsort(visibility.last[:, 0]).astype(jnp.int32).reshape(-1, walk.shape.batch)
    results = Attended(out, lse, None if scoring.bias is None else lse)
    return walk.over_queries(complete, results, order)


def _empty_sums(shape: tuple[int, ...]) -> tuple[Array, Array, Float[Array, "B H T D"]]:
    """Each query's greatest score, sum of weights and weighted sum of values, before any key."""
    total = jnp.zeros((*shape[:-1], 1), jnp.float32)
    # A finite first peak keeps -inf minus -inf out of a row that sees nothing.
    return total + jnp.finfo(jnp.float32).min, total, jnp.zeros(shape, jnp.float32)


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
) -> tuple[Array, Array, Array, Scoring]:
    """`(dq, dk, dv, dscoring)`, from weights that are recomputed a tile at a time."""
    walk = _Walk(q, k, visibility, scoring, span)
    # Or XLA clears every layer's sums at the start of the step, and holds them all.
    zero, g = lax.optimization_barrier((jnp.float32(0), g))

    def differentiate(tile: Tile, grads: tuple) -> tuple:
        queries = _read(tile, q, _QUERIES)
        dout = _read(tile, g, _QUERIES).astype(queries.dtype)
        tile_lse = tile.read(lse, "B H T")[..., None]
        tile_lse = jnp.where(tile_lse == -jnp.inf, 0, tile_lse)
        # Σ P·dP over all keys is g·out, which needs no pass over them.
        mean_dweight = (_read(tile, out, _QUERIES).astype(jnp.float32) * dout).sum(-1)[..., None]
        if dlse is not None:  # Its gradient is P itself.
            mean_dweight -= tile.read(dlse, "B H T")[..., None]

        def take_in(tile: Tile, visible: Array, grads: tuple) -> tuple:
            dqueries, dk, dv, dscoring = grads
            keys, values = _read(tile, k, _KEYS), _read(tile, v, _KEYS)
            scores, slope = walk.scores(tile, visible, queries, keys)
            weights = jnp.exp(scores - tile_lse)
            dweights = dropped(_products(dout, values), visibility.dropout, tile)
            dscores = weights * (dweights - mean_dweight)
            # Products with a hidden slot may have overflowed, and 0·inf is not 0.
            dproducts = jnp.where(weights == 0, 0, dscores * slope)
            kept = dropped(weights, visibility.dropout, tile)
            seeing, dseeing = (_seen(x, visible, across=-1) for x in (queries, dout))
            return (
                dqueries + _weigh_keys(dproducts, _seen(keys, visible)),
                tile.add(dk, _KEYS, _weigh_queries(dproducts, seeing, keys.shape[1])),
                tile.add(dv, _KEYS, _weigh_queries(kept, dseeing, keys.shape[1])),
                walk.add_bias_gradients(tile, dscoring, dscores),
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
        self.is_fixed = _tiles.suits_a_fixed_walk(q.shape, k.shape, visibility.band)
        if self.is_fixed:
            shape = _tiles.large_tile_shape(q.shape, k.shape, visibility.band)
        else:
            mask_shape = None if visibility.mask is None else visibility.mask.shape
            shape = _tiles.tile_shape(q.shape, k.shape, span, mask_shape)
        self.shape = shape._replace(keys=_parts(shape.keys, self.columns) * self.columns)

    def over_queries(
        self,
        visit: Callable[[Tile, Carry], Carry],
        carry: Carry,
        order: Int[Array, "tiles rows"] | None = None,
    ) -> Carry:
        """A fixed walk visits a tile of queries several times: once for each tile of its keys."""
        batch, queries, heads, _ = self.q.shape
        shape, key_heads = self.shape, self.k.shape[2]
        tile_heads = shape.key_heads * (heads // key_heads)
        head_steps, query_steps = heads // tile_heads, _parts(queries, shape.queries)
        if self.is_fixed:
            pairs = _tiles.visits(shape, queries, self.k.shape[1], self.visibility.band)
            visits, query_steps = np.array(pairs, np.int32), len(pairs)

        def step(index: Array, carry: Carry) -> Carry:
            index, t = _divmod(index, query_steps)
            t, key_step = lax.dynamic_index_in_dim(visits, t, 0, False) if self.is_fixed else (t, 0)
            b, h = _divmod(index, head_steps)
            ranges = {
                "B": (b * shape.batch if order is None else order[b], shape.batch),
                "H": (h * tile_heads, tile_heads),
                "Hkv": (h * shape.key_heads, shape.key_heads),
                "T": (jnp.minimum(t * shape.queries, queries - shape.queries), shape.queries),
                # The last tile is moved back to fit. Its queries before this start are repeats.
                "new": (t * shape.queries, shape.queries),
                "key step": (key_step, 1),
            }
            return visit(Tile(ranges), carry)

        steps = batch // shape.batch * head_steps * query_steps
        # JAX sees a fixed length in NumPy's.
        count = np.int32 if self.is_fixed or is_autodiff() else jnp.int32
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

        def step(new: Array, carry: Carry) -> Carry:
            start = jnp.minimum(new, keys - size)
            here = tile.along(S=(start, size), rows=(start // self.columns, size // self.columns))
            key = here.indices("S")
            visible = (jnp.maximum(first, new)[..., None] <= key) & (key <= last[..., None])
            if visibility.key_mask is not None:
                visible &= here.read(visibility.key_mask, "B S")[:, None]
            if (ids := visibility.segment_ids) is not None:
                visible &= here.read(ids, "B T")[..., None] == here.read(ids, "B S")[:, None]
            visible = visible[:, None]
            if visibility.mask is not None:
                visible &= here.read(visibility.mask, _SCORES)
            return visit(here, visible, carry)

        if self.is_fixed:
            return step(lowest + tile.ranges["key step"][0] * size, carry)
        next_shown = self._skipping_hidden_keys(tile)
        return _while_at_most(
            highest,
            lambda new, carry: (next_shown(new + size), step(new, carry)),
            vary_like((next_shown(lowest), carry), self.q),
            most_rounds=_parts(keys, size),
        )

    def _skipping_hidden_keys(self, tile: Tile) -> Callable[[Array], Array]:
        """Gives the first key from some key on that the mask shows to any of the tile's queries."""
        if self.visibility.mask is None:
            return lambda key: key
        shown, keys = tile.read(self.visibility.mask, _SCORES).any((0, 1, 2)), self.k.shape[1]
        candidates = jnp.where(shown, jnp.arange(keys, dtype=jnp.int32), keys)
        return lambda key: jnp.where(candidates >= key, candidates, keys).min()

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
        if "slopes" in biases:
            scores -= biases["slopes"] * self._distances(tile)
        if "row_bias" in biases:
            # With the keys flat, XLA would divide each index by the grid's width, unvectorised.
            scores, visible = (_as_grid(x, self.columns) for x in (scores, visible))
            scores += biases["row_bias"][..., None] + biases["column_bias"][..., None, :]
        scores = _cpu.stored(jnp.where(visible, scores, -jnp.inf))
        return scores.reshape(*queries.shape[:-1], -1), slope

    def add_bias_gradients(self, tile: Tile, dscoring: Scoring, dscores: Array) -> Scoring:
        parts = {"bias": dscores}
        if dscoring.slopes is not None:
            parts["slopes"] = -dscores * self._distances(tile)
        if dscoring.column_bias is not None:
            grid = _as_grid(dscores, self.columns)
            parts |= {"row_bias": grid.sum(-1), "column_bias": grid.sum(-2)}
        sums: dict[str, Any] = {}
        for name, x in _biases(dscoring).items():
            axes = _BIAS_AXES[name]
            sums[name] = tile.add(x, axes, sum_to_shape(parts[name], tile.read(x, axes).shape))
        return dataclasses.replace(dscoring, **sums)

    def _distances(self, tile: Tile) -> Float[Array, "B 1 T S"]:
        assert self.visibility.positions is not None
        positions = tile.read(self.visibility.positions, "B T")[:, None, :, None]
        return abs(positions - tile.indices("S")[None, None, None]).astype(jnp.float32)


def _while_at_most(
    highest: Array,
    step: Callable[[Array, Carry], tuple[Array, Carry]],
    start: tuple[Array, Carry],
    *,
    most_rounds: int,
) -> Carry:
    """Repeat `index, carry = step(index, carry)` while the index is at most `highest`."""
    if not is_autodiff():
        return lax.while_loop(lambda x: x[0] <= highest, lambda x: step(*x), start)[1]
    one_round = recomputed(lambda _, x: lax.cond(x[0] <= highest, step, lambda *x: x, *x))
    return lax.fori_loop(0, most_rounds, one_round, start)[1]


def _parts(size: int, part: int) -> int:
    return (size + part - 1) // part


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
    return x if target().is_cpu else jnp.where(visible.any((1, across))[:, None, :, None], x, 0)


def _as_grid(x: Shaped[Array, "B H T S"], columns: int) -> Shaped[Array, "B H T rows columns"]:
    return x.reshape(*x.shape[:-1], -1, columns)


def _divmod(index: Array, count: int) -> tuple[Array, Array]:
    """Without the steps that `divmod` spends on negative numbers."""
    return lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))


def _biases(scoring: Scoring) -> dict[str, Array]:
    return {name: x for name in _BIAS_AXES if (x := getattr(scoring, name)) is not None}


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
