"""A boolean mask that hides 7 of every 8 blocks, beside attention with no mask."""

import numpy as np

from benchmarks.cases.attention import on_cpu, on_gpu, torch_sdpa
from benchmarks.harness import Contender, variant
from benchmarks.operations import in_jax, in_torch, normals, torch_device


def scattered_blocks(tokens):
    """Each 128 queries see an eighth of the blocks of 128 keys, chosen at random."""
    count = max(tokens // 128, 8)
    blocks = np.random.default_rng(0).permuted(np.tile(np.arange(count), (count, 1)), axis=1)
    return np.kron(blocks < count // 8, np.ones((tokens // count,) * 2, bool))


def brojax_masked(shape, dtype, is_masked=True, **how):
    from brojax import ops

    def function(q, k, v, mask):
        return ops.attention(q, k, v, mask=mask if is_masked else None)

    # As a constant, the mask could be read while the program compiles.
    operands = *normals(*[shape] * 3), scattered_blocks(shape[1])
    return in_jax(function, operands, dtype=[dtype] * 3 + ["bool"], **how)


def torch_masked(shape, **how):
    import torch

    mask = torch.from_numpy(scattered_blocks(shape[1])).to(torch_device())
    return in_torch(lambda *qkv: torch_sdpa(*qkv, attn_mask=mask), normals(*[shape] * 3), **how)


CONTENDERS = [
    Contender("brojax", brojax_masked),
    variant("no mask", brojax_masked, is_masked=False),
    Contender("torch SDPA", torch_masked, peer=True),
]
CASES = [
    on_cpu("mask", CONTENDERS, (1, 4096, 8, 64), backward=True),
    on_gpu("mask", CONTENDERS, (1, 16384, 16, 128), backward=True),
]
