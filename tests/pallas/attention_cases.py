"""Inputs for the attention kernels, and a dense float64 reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from brojax._attention_spec import Scoring, Visibility
from brojax.ops._attention._core import plan
from brojax.pallas import attention


def operands(
    batch, queries, keys, heads, key_heads, size, *, dtype=jnp.bfloat16, causal=False, window=None,
    bounds=None, key_mask=None, segment_ids=None, scale=None, softcap=None, bias=None, grid=None,
    mask=None, slopes=False, value_size=None, random=True,
):  # fmt: skip
    """`(q, k, v, visibility, scoring, g)`. `bias` is an array or a shape, and `grid` a shape."""
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=dtype):
        if not random:
            return jax.ShapeDtypeStruct(shape, dtype)
        return rng.standard_normal(shape).astype(dtype)

    position = np.arange(queries) + keys - queries
    first = np.maximum(position - window + 1, 0) if window else 0
    bounds = bounds or (first, position if causal else keys - 1)
    first, last = (np.broadcast_to(x, (batch, queries)).astype(np.int32) for x in bounds)
    scoring = Scoring(
        size**-0.5 if scale is None else scale,
        softcap,
        normal(*bias, dtype=jnp.float32) if isinstance(bias, tuple) else bias,
        *(normal(batch, heads, queries, n) for n in grid or ()),
    )
    q, g = (normal(batch, queries, heads, n) for n in (size, value_size or size))
    k, v = (normal(batch, keys, key_heads, n) for n in (size, value_size or size))
    visibility = Visibility(first, last, key_mask, segment_ids, mask=mask)
    if slopes:
        positions = np.broadcast_to(position, first.shape).astype(np.int32)
        visibility = dataclasses.replace(visibility, positions=positions)
        slopes = np.geomspace(0.01, 0.2, heads, dtype=np.float32).reshape(1, heads, 1, 1)
        scoring = dataclasses.replace(scoring, slopes=slopes)
    return q, k, v, visibility, scoring, g


def forward(*operands):
    return attention.forward(*operands)[:2]


def decode(*operands):
    return attention.decode(*operands)[:2]


def forward_and_backward(q, k, v, visibility, scoring, g):
    out, lse = forward(q, k, v, visibility, scoring)
    return out, lse, *attention.backward(q, k, v, visibility, scoring, out, lse, g)


def forward_and_backward_on_a_mesh(*operands):
    settled = plan("attention", "pallas", operands[:5])
    results = settled.forward(*operands[:5])
    return *results[:2], *settled.backward(operands[:5], results, operands[5])


def visible(visibility, keys):
    """[B, #H, T, S]."""
    key = np.arange(keys)
    seen = (visibility.first[..., None] <= key) & (key <= visibility.last[..., None])
    if visibility.key_mask is not None:
        seen &= visibility.key_mask[:, None]
    if (ids := visibility.segment_ids) is not None:
        seen &= ids[:, :, None] == ids[:, None]
    return seen[:, None] & (True if visibility.mask is None else visibility.mask)


def reference(q, k, v, visibility, scoring, g):
    """What `forward_and_backward` should return."""
    q, k, v, g, scoring = jax.tree.map(lambda x: np.asarray(x, np.float64), (q, k, v, g, scoring))
    batch, keys, key_heads, _ = k.shape
    group = q.shape[2] // key_heads
    q, k, v, g = (x.swapaxes(1, 2) for x in (q, k.repeat(group, 2), v.repeat(group, 2), g))

    scores, slope = scoring.scale * q @ k.mT, 1
    if cap := scoring.softcap:
        scores = cap * np.tanh(scores / cap)
        slope = 1 - (scores / cap) ** 2
    if scoring.bias is not None:
        scores = scores + scoring.bias
    if scoring.row_bias is not None:
        cells = scoring.row_bias[..., :, None] + scoring.column_bias[..., None, :]
        scores = scores + cells.reshape(scores.shape)
    if scoring.slopes is not None:
        distances = abs(visibility.positions[:, None, :, None] - np.arange(keys))
        scores = scores - scoring.slopes * distances
    scores = np.where(visible(visibility, keys), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - np.nan_to_num(lse, neginf=0)[..., None])

    dweights = g @ v.mT
    ds = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
    if scoring.bias is not None:
        shared = tuple(axis for axis, n in enumerate(scoring.bias.shape) if n == 1)
        scoring = dataclasses.replace(scoring, bias=ds.sum(shared, keepdims=True))
    if scoring.row_bias is not None:
        by_cell = ds.reshape(cells.shape)
        scoring = dataclasses.replace(scoring, row_bias=by_cell.sum(4), column_bias=by_cell.sum(3))
    if scoring.slopes is not None:
        dslopes = -(ds * distances).sum((0, 2, 3), keepdims=True)
        scoring = dataclasses.replace(scoring, slopes=dslopes)
    ds = ds * slope * scoring.scale
    dk, dv = (
        x.reshape(batch, key_heads, group, keys, -1).sum(2) for x in (ds.mT @ q, weights.mT @ g)
    )
    out, dq, dk, dv = (x.swapaxes(1, 2) for x in (weights @ v, ds @ k, dk, dv))
    return out, lse, dq, dk, dv, scoring
