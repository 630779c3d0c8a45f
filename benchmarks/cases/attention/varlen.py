"""Sequences laid end to end: `shape[0]` of `shape[1]` tokens each or, if `ragged`, up to that."""

import functools

import numpy as np

from benchmarks.cases.attention import attention_flops, cudnn_attention, on_cpu, on_gpu, torch_sdpa
from benchmarks.harness import Contender
from benchmarks.operations import in_jax, in_torch, normals, require_gpu, torch_device


def packed_inputs(shape, ragged):
    count, longest, *head = shape
    shortest = max(longest // 16, 1) if ragged else longest
    lengths = np.random.default_rng(1).integers(shortest, longest + 1, count)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return normals(*[(offsets[-1], *head)] * 3), offsets


def brojax_varlen(shape, ragged, causal, **how):
    from brojax import ops

    operands, offsets = packed_inputs(shape, ragged)

    def attend(q, k, v):
        return ops.varlen_attention(q, k, v, offsets, offsets, causal=causal)

    return in_jax(attend, operands, **how)


def brojax_segments(shape, ragged, causal, **how):
    from brojax import ops

    operands, offsets = packed_inputs(shape, ragged)
    ids = np.repeat(np.arange(shape[0]), np.diff(offsets))[None]

    def attend(q, k, v):
        return ops.attention(q[None], k[None], v[None], segment_ids=ids, causal=causal)[0]

    return in_jax(attend, operands, **how)


def brojax_batch(shape, ragged, causal, **how):
    from brojax import ops

    return in_jax(functools.partial(ops.attention, causal=causal), normals(*[shape] * 3), **how)


def cudnn_padded(shape, ragged, causal, **how):
    """On a padded batch. The padding is put on and taken off outside the timing."""
    attend = cudnn_attention(is_causal=causal)
    operands, offsets = packed_inputs(shape, ragged)
    lengths = np.diff(offsets)
    if ragged:
        attend = functools.partial(attend, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    real = np.arange(shape[1]) < lengths[:, None]
    padded = np.zeros((3, *shape), np.float32)
    padded[:, real] = operands
    on_batch = in_jax(attend, padded, **how)

    def run():
        return (np.asarray(result)[real] for result in on_batch())

    run.launch = on_batch.launch
    return run


def torch_varlen(shape, ragged, causal, **how):
    require_gpu()
    import torch
    from torch.nn.attention.varlen import varlen_attn

    operands, offsets = packed_inputs(shape, ragged)
    offsets, window = torch.from_numpy(offsets).to(torch_device()), (-1, 0 if causal else -1)

    def attend(q, k, v):
        return varlen_attn(q, k, v, offsets, offsets, shape[1], shape[1], window_size=window)

    return in_torch(attend, operands, **how)


def torch_batch(shape, ragged, causal, **how):
    function = functools.partial(torch_sdpa, is_causal=causal)
    return in_torch(function, normals(*[shape] * 3), **how)


BROJAX = Contender("brojax", brojax_varlen)
TORCH_BATCH = Contender("torch SDPA", torch_batch, peer=True)
ON_GPU = [
    BROJAX,
    Contender("cuDNN", cudnn_padded),
    Contender("torch varlen", torch_varlen, peer=True),
]
WINDOWS = {"ragged": False, "causal": False, "backward": True, "flops": attention_flops}
CASES = [
    on_cpu(
        "packed",
        [BROJAX, Contender("segment ids", brojax_segments), Contender("a batch", brojax_batch)],
        (64, 512, 4, 64),
        ragged=False,
        causal=True,
        backward=True,
        rounds=3,
    ),
    on_cpu("vision-windows", [BROJAX, TORCH_BATCH], (64, 64, 16, 80), **WINDOWS),
    on_gpu("vision-windows", ON_GPU, (256, 64, 16, 80), **WINDOWS),
    on_gpu("documents", ON_GPU, (32, 2048, 16, 128), ragged=True, causal=True, backward=True),
]
