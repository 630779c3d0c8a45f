"""Attention over a grid, with SAM's decomposed relative positions.

The position term of a score is `q·table_h[dy] + q·table_w[dx]`. So each query needs one number
per row of keys and one per column, which the core adds to the scores a tile at a time.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from brojax._attention_spec import Dropout, Scoring
from brojax.ops._attention import _core, _dropout, _visibility
from brojax.ops._attention._multi_head import Projections, check_projections
from brojax.ops._attention._operands import Scale, checked_options, fold_scale, traced_once
from brojax.ops._checks import Checks
from brojax.ops._dense import linear
from brojax.ops._implementation import Implementation
from brojax.ops._vjp import define_op


def rel_pos_attention(
    q: Float[Array, "B rows columns H D"],
    k: Float[Array, "B rows columns H D"],
    v: Float[Array, "B rows columns H D"],
    rel_pos_h: Float[Array, "max(2*rows-1,0) D"],
    rel_pos_w: Float[Array, "max(2*columns-1,0) D"],
    *,
    scale: Scale = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "B rows columns H D"]:
    """Every cell of a grid attends to all of it, with a learned term for their offset.

    A query at (y, x) gives the key at (y', x') the score

        scale·q·k + q·rel_pos_h[y − y' + rows − 1] + q·rel_pos_w[x − x' + columns − 1]

    Neither that bias nor the weights are ever stored, in the forward or in the backward. Dropout
    is as in `attention`.
    """
    check = Checks("rel_pos_attention")
    for name, x in {"q": q, "k": k, "v": v}.items():
        check.floats(name, x, "B rows columns H D")
    check.same_dtype(q=q, k=k, v=v)
    _check_tables(check, rel_pos_h, rel_pos_w, q.shape[1:3], q.shape[-1])
    options = checked_options(check, scale, implementation)
    options |= _dropout.checked_dropout(check, dropout_rate, dropout_key)
    return _rel_pos_attention(q, k, v, rel_pos_h, rel_pos_w, **options)


def _check_tables(
    check: Checks, rel_pos_h: Array, rel_pos_w: Array, grid: tuple[int, ...], head_size: int
) -> None:
    for name, table, side in zip("hw", (rel_pos_h, rel_pos_w), grid, strict=True):
        check.floats(f"rel_pos_{name}", table, f"{max(2 * side - 1, 0)} {head_size}")


@traced_once
def _rel_pos_attention(
    q: Array,
    k: Array,
    *others: Any,
    scale: Scale,
    dropout_rate: float,
    dropout_key: PRNGKeyArray | None,
    implementation: Implementation | None,
) -> Array:
    batch, cells, heads = q.shape[0], q.shape[1] * q.shape[2], q.shape[3]
    others += (_dropout.draw(batch, heads, cells, cells, dropout_rate, dropout_key),)
    k, scale = fold_scale(k, scale)  # The position terms need q as it is.
    shapes = jax.eval_shape(functools.partial(_flatten, scale=scale), q, k, *others)
    plan = _core.plan("rel_pos_attention", implementation, shapes)
    return _attend(q, k, *others, scale=scale, plan=plan) if q.size else jnp.zeros_like(q)


def _forward(*operands: Any, scale: float, plan: _core.Plan) -> tuple[Array, tuple[Any, ...]]:
    attended = plan.forward(*_flatten(*operands, scale=scale))
    out = attended.out.reshape(operands[0].shape)
    return out, (operands, attended._replace(out=out))


def _backward(
    saved: tuple[Any, ...], g: Array, *, scale: float, plan: _core.Plan
) -> tuple[Any, ...]:
    operands, attended = saved
    q, _, _, rel_pos_h, rel_pos_w, _ = operands
    attended = attended._replace(out=_as_sequence(attended.out))
    *grads, dscoring = plan.backward(_flatten(*operands, scale=scale), attended, _as_sequence(g))
    dq, dk, dv = (grad.reshape(q.shape) for grad in grads)
    drows, dcolumns = jax.tree.leaves(dscoring)
    dq_h, dtable_h = _position_terms_backward(q, rel_pos_h, "y", drows)
    dq_w, dtable_w = _position_terms_backward(q, rel_pos_w, "x", dcolumns)
    return dq + dq_h + dq_w, dk, dv, dtable_h, dtable_w, None


_attend = define_op(_forward, _backward)


def _flatten(
    q: Array,
    k: Array,
    v: Array,
    rel_pos_h: Array,
    rel_pos_w: Array,
    dropout: Dropout | None,
    *,
    scale: float,
) -> tuple[Any, ...]:
    """The core's operands, with the grid as a sequence."""
    scoring = Scoring(
        scale,
        row_bias=_position_terms(q, rel_pos_h, "y"),
        column_bias=_position_terms(q, rel_pos_w, "x"),
    )
    q, k, v = map(_as_sequence, (q, k, v))
    batch, cells = q.shape[:2]
    visibility = _visibility.around(
        _visibility.newest_positions(cells, batch, cells), cells, start=0
    )
    return q, k, v, dataclasses.replace(visibility, dropout=dropout), scoring


def _as_sequence(x: Float[Array, "B rows columns H D"]) -> Float[Array, "B T H D"]:
    batch, rows, columns, *head = x.shape
    return x.reshape(batch, rows * columns, *head)


def _offsets(table: Array) -> np.ndarray:
    """The table's entry for each pair of a query's and a key's coordinate."""
    side = (len(table) + 1) // 2
    return np.arange(side)[:, None] - np.arange(side) + side - 1


def _position_terms(q: Array, table: Array, axis: str) -> Float[Array, "B H T side"]:
    pairs = table.astype(q.dtype)[_offsets(table)]
    terms = _einsum(f"byxhd,{axis}kd->{_leading(axis)}k", q, pairs)
    return _as_sequence(jnp.einsum(f"{_leading(axis)}k->byxhk", terms)).swapaxes(1, 2)


def _position_terms_backward(q: Array, table: Array, axis: str, g: Array) -> tuple[Array, Array]:
    pairs = table.astype(q.dtype)[_offsets(table)]
    g = g.astype(q.dtype).swapaxes(1, 2).reshape(*q.shape[:-1], -1)
    dq = _einsum(f"byxhk,{axis}kd->{_leading(axis)}d", g, pairs)
    dpairs = _einsum(f"byxhk,byxhd->{axis}kd", g, q)
    dtable = jnp.zeros(table.shape, jnp.float32).at[_offsets(table)].add(dpairs)
    return jnp.einsum(f"{_leading(axis)}d->byxhd", dq), dtable


def _leading(axis: str) -> str:
    """The order in which a product that is batched over `axis` comes out without a transpose."""
    return axis + "byxh".replace(axis, "")


_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def rel_pos_self_attention(
    x: Float[Array, "*batch rows columns E"],
    wq: Float[Array, "E E"],
    wk: Float[Array, "E E"],
    wv: Float[Array, "E E"],
    wo: Float[Array, "E E"],
    rel_pos_h: Float[Array, "row_offsets D"],
    rel_pos_w: Float[Array, "column_offsets D"],
    *,
    num_heads: int,
    bq: Float[Array, " E"] | None = None,
    bk: Float[Array, " E"] | None = None,
    bv: Float[Array, " E"] | None = None,
    bo: Float[Array, " E"] | None = None,
    window: int | None = None,
    scale: Scale = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*batch rows columns E"]:
    """The projections of `multi_head_attention` around `rel_pos_attention`.

    Args:
        window: each `window × window` tile is a grid of its own, and both tables have
            `2·window − 1` rows. As in SAM, x is padded with zeros at the bottom and right before
            it is projected, and the padding acts as keys.
    """
    check = Checks("rel_pos_self_attention")
    check.floats("x", x, "... rows columns E")
    projections = ((wq, bq), (wk, bk), (wv, bv), (wo, bo))
    check_projections(check, projections, num_heads, context_axis="E")
    options = checked_options(check, scale, implementation, window=window)
    grid = x.shape[-3:-1] if window is None else (window, window)
    _check_tables(check, rel_pos_h, rel_pos_w, grid, x.shape[-1] // num_heads)
    return _rel_pos_self_attention(
        x, projections, rel_pos_h, rel_pos_w, num_heads=num_heads, **options
    )


@traced_once
def _rel_pos_self_attention(
    x: Array,
    projections: Projections,
    *tables: Array,
    num_heads: int,
    window: int | None,
    **options: Any,
) -> Array:
    *batch, rows, columns, width = x.shape
    height, breadth = (rows, columns) if window is None else (window, window)
    if not x.size:
        return jnp.zeros_like(x)
    down, across = math.ceil(rows / height), math.ceil(columns / breadth)

    def as_tiles(projection: tuple[Array, Array | None]) -> Array:
        # A projected zero is the bias, so the padding need not go through the product.
        w, b = projection
        y = linear(x, w).reshape(-1, rows, columns, width)
        y = jnp.pad(y, ((0, 0), (0, down * height - rows), (0, across * breadth - columns), (0, 0)))
        y = y if b is None else (y + b).astype(y.dtype)
        y = y.reshape(-1, down, height, across, breadth, width).swapaxes(2, 3)
        return y.reshape(-1, height, breadth, num_heads, width // num_heads)

    q, k, v = map(as_tiles, projections[:3])
    y = rel_pos_attention(q, k, v, *tables, **options)
    y = y.reshape(-1, down, across, height, breadth, width).swapaxes(2, 3)
    y = y.reshape(*batch, down * height, across * breadth, width)
    return linear(y[..., :rows, :columns, :], *projections[3])
