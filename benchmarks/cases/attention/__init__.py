"""What the attention cases share.

A size's `shape` is q's. Cases on a GPU are in bfloat16, and those on a CPU in float32.
"""

import functools

import numpy as np

from benchmarks.harness import Case
from benchmarks.operations import require_gpu

TOY = (2, 64, 2, 16)


def torch_sdpa(q, k, v, **options):
    from torch.nn.functional import scaled_dot_product_attention

    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def cudnn_attention(**options):
    import jax

    require_gpu()
    return functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)


def attention_flops(shape, backward, causal=True, **_):
    batch, *tokens, heads, head_size = shape
    pairs = batch * heads * np.prod(tokens) ** 2 / (2 if causal else 1)
    return (14 if backward else 4) * pairs * head_size


def on_cpu(name, contenders, shape, toy=TOY, *, rounds=5, flops=None, **size):
    size = {"shape": shape, "dtype": "float32", **size}
    return Case(f"attention/{name}", contenders, size, {"shape": toy}, rounds=rounds, flops=flops)


def on_gpu(name, contenders, shape, toy=TOY, *, flops=None, bytes_moved=None, **size):
    size = {"shape": shape, "dtype": "bfloat16", **size}
    rates = {"flops": flops, "bytes_moved": bytes_moved}
    return Case(f"attention/gpu/{name}", contenders, size, {"shape": toy}, "gpu", 3e-2, **rates)
