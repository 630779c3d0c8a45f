"""Calls that each implementation must get right."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from brojax import ops
from tests.ops.attention import reference

TOLERANCES = {jnp.float32: 1e-5, jnp.float16: 2e-3, jnp.bfloat16: 1.5e-2}


def normals(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def both_ways(function):
    """`(g, *operands) -> (result, gradients)`"""

    def run(g, *operands):
        result, backward = jax.vjp(function, *operands)
        return result, backward(g)

    return run


@dataclasses.dataclass(frozen=True)
class Case:
    op: Callable
    reference: Callable
    shapes: tuple
    options: dict

    def inputs(self, dtype=jnp.float32):
        """A cotangent, then the float operands. Those after q, k and v are small, as learned."""
        arrays = normals((*self.shapes[0][:-1], self.shapes[2][-1]), *self.shapes)
        return [(x if i < 4 else x / 4).astype(dtype) for i, x in enumerate(arrays)]

    def function(self, implementation=None):
        return functools.partial(self.op, **self.options, implementation=implementation)

    def expected(self, *inputs):
        return self.reference(*inputs, **self.options)


def _attention(q, k, v, bias=None, **options):
    return ops.attention(q, k, v, bias=bias, **options)


def attention(batch, queries, keys, heads=(2, 2), size=64, bias=None, **options):
    q, k = (batch, queries, heads[0], size), (batch, keys, heads[1], size)
    return Case(_attention, reference.attention, (q, k, k, *filter(None, [bias])), options)


def decode(lengths, queries, slots, heads=(4, 2), size=64, **options):
    shapes = attention(np.size(lengths), queries, slots, heads, size).shapes
    return Case(ops.decode_attention, reference.decode, shapes, {"lengths": lengths, **options})


def varlen(query_ends, key_ends, queries, keys, heads=(2, 1), size=64, **options):
    shapes = tuple(shape[1:] for shape in attention(1, queries, keys, heads, size).shapes)
    offsets = {"cu_seqlens_q": np.array(query_ends), "cu_seqlens_k": np.array(key_ends)}
    return Case(ops.varlen_attention, reference.varlen, shapes, offsets | options)


def rel_pos(batch, rows, columns, heads=1, size=64, **options):
    shapes = (
        *[(batch, rows, columns, heads, size)] * 3,
        (2 * rows - 1, size),
        (2 * columns - 1, size),
    )
    return Case(ops.rel_pos_attention, reference.rel_pos, shapes, options)


def general(case, value_size):
    """With another value size, learned sinks and slopes, and the log-sum-exp in the output."""

    def op(q, k, v, sinks, roots, **options):
        options |= {"sinks": sinks, "alibi_slopes": roots.astype(jnp.float32) ** 2}
        out, lse = case.op(q, k, v, return_lse=True, **options)
        return (out + lse.mT[..., None]).astype(out.dtype)

    q, k, _ = case.shapes
    expected = reference.general
    if case.reference is not reference.attention:
        expected = functools.partial(case.reference, attention=expected)
    return Case(op, expected, (q, k, (*k[:-1], value_size), q[-2:-1], q[-2:-1]), case.options)


def blocks(*shape, side=128):
    """A mask in which a third of the blocks are hidden, a third shown, and a third in shreds."""
    rng = np.random.default_rng(0)
    *lead, rows, columns = np.indices(shape)
    return rng.random(shape) < (sum(lead) + rows // side + columns // side) % 3 / 2


def left_padding(counts, keys):
    return np.arange(keys) >= np.array(counts)[:, None]


# These run through the kernels too, at several seconds each.
SHARED = {
    "ragged last tile": attention(1, 200, 200, (2, 1), causal=True),
    "window, padding and scattered segments": attention(
        1,
        150,
        150,
        (1, 1),
        size=80,
        window=70,
        key_mask=left_padding([9], 150),
        segment_ids=np.repeat([[7, -1, 7, 3]], [40, 30, 50, 30], axis=1),
    ),
    "bias and softcap": attention(2, 20, 75, (1, 1), bias=(20, 75), softcap=2.0, scale=0.3),
    "varlen, causal": varlen([2, 2, 70, 75, 130], [0, 9, 50, 50, 140], 140, 150, causal=True),
    "decode": decode(np.array([290, 3]), 1, 300, (2, 1), key_mask=left_padding([140, 1], 300)),
    "rel-pos, not square": rel_pos(1, 5, 14),
    "general": general(attention(1, 20, 140, (2, 1), 40, mask=blocks(2, 20, 140)), 24),
}
ALL = SHARED | {
    "no mask": attention(2, 75, 300, size=60),
    "causal over several tiles": attention(1, 530, 530, (2, 1), size=8, causal=True),
    "more keys than queries": attention(1, 70, 290, size=8, causal=True, window=100),
    "more queries than keys": attention(1, 290, 70, size=8, causal=True),
    "narrow window": attention(1, 70, 70, size=8, window=2, bias=(2, 1, 70)),
    "window beyond int32": attention(1, 5, 9, size=8, window=2**40),
    "float key mask": attention(1, 3, 4, size=8, key_mask=np.array([[0.49, 0.5, 0.0, 1.0]])),
    "whole bias": attention(2, 300, 270, size=8, bias=(2, 2, 300, 270), causal=True),
    "bias for each key": attention(2, 300, 270, size=8, bias=(2, 1, 1, 270)),
    "varlen, windows": varlen([0, 64, 128, 150, 214], [0, 64, 128, 150, 214], 220, 220, size=80),
    "decode, a few tokens": decode(np.array([3, 257]), 3, 400, window=130, softcap=3.0),
    "decode, a prompt": decode(310, 300, 512, size=8, key_mask=left_padding([20], 512)),
    "a mask for each row and head": attention(2, 140, 600, size=8, mask=blocks(2, 2, 140, 600)),
    "a mask of queries": attention(1, 290, 9, size=8, mask=blocks(290, 1), causal=True),
    "general, varlen": general(varlen([0, 9, 150], [0, 290, 300], 150, 300, size=8), 12),
    "general, decode": general(decode(np.array([3, 257]), 3, 400, size=8, window=130), 4),
    "rel-pos, window": rel_pos(2, 14, 14, heads=2, size=80),
    "rel-pos over several tiles": rel_pos(1, 19, 23, size=8, scale=0.5),
    "rel-pos, rows wider than a tile": rel_pos(1, 2, 270, size=4),
}
