"""One new token against a cache. Here `shape` is the cache's."""

import functools
import math

import numpy as np

from benchmarks.cases.attention import on_cpu, on_gpu
from benchmarks.harness import Contender, jitted, variant
from benchmarks.operations import in_jax, normals


def query_and_caches(shape, heads):
    return normals((shape[0], 1, heads, shape[-1]), shape, shape)


def brojax_decode(shape, heads, dtype, share_filled=1):
    from brojax import ops

    operands = (x.astype(dtype) for x in query_and_caches(shape, heads))
    return jitted(ops.decode_attention, *operands, np.full(shape[0], int(shape[1] * share_filled)))


def xla_decode(shape, heads, dtype):
    import jax

    operands = query_and_caches(shape, heads)
    return in_jax(jax.nn.dot_product_attention, operands, dtype=dtype, backward=False)


def copy_one_cache(shape, heads, dtype):
    """Reading one cache and writing it moves as many bytes as reading both."""
    return in_jax(lambda cache: -cache, normals(shape), dtype=dtype, backward=False)


CASES = [
    on_cpu(
        "decode",
        [
            Contender("brojax", functools.partial(brojax_decode, share_filled=1 / 64)),
            variant("a full cache", brojax_decode),
        ],
        (1, 8192, 3, 64),
        (1, 64, 3, 16),
        heads=9,
    ),
    on_gpu(
        "decode",
        [
            Contender("brojax", brojax_decode),
            variant("a copy", copy_one_cache),
            Contender("jax.nn", xla_decode),
        ],
        (16, 8192, 8, 128),
        heads=32,
        bytes_moved=lambda shape, **_: 2 * 2 * math.prod(shape),
    ),
]
