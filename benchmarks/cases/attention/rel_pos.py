"""SAM's attention over a square grid, beside torch's SDPA with the dense bias."""

import functools

from benchmarks.cases.attention import attention_flops, on_cpu, on_gpu, torch_sdpa
from benchmarks.harness import Contender
from benchmarks.operations import in_jax, in_torch, normals


def grid_inputs(shape):
    *qkv, rel_pos_h, rel_pos_w = normals(*[shape] * 3, *[(2 * shape[1] - 1, shape[-1])] * 2)
    return [*qkv, rel_pos_h / 16, rel_pos_w / 16]


def brojax_rel_pos(shape, **how):
    from brojax import ops

    return in_jax(ops.rel_pos_attention, grid_inputs(shape), **how)


def torch_rel_pos(shape, **how):
    import torch

    side = shape[1]

    def attend(q, k, v, rel_pos_h, rel_pos_w):
        cells = torch.arange(side, device=q.device)
        offsets = cells[:, None] - cells + side - 1
        by_row = torch.einsum("byxhd,ykd->bhyxk", q, rel_pos_h[offsets])
        by_column = torch.einsum("byxhd,xkd->bhyxk", q, rel_pos_w[offsets])
        bias = (by_row[..., None] + by_column[..., None, :]).flatten(4).flatten(2, 3)
        return torch_sdpa(*(x.flatten(1, 2) for x in (q, k, v)), attn_mask=bias).reshape(shape)

    return in_torch(attend, grid_inputs(shape), **how)


CONTENDERS = [
    Contender("brojax", brojax_rel_pos),
    Contender("torch SDPA", torch_rel_pos, peer=True),
]
COMMON = {
    "toy": (2, 4, 4, 2, 16),
    "backward": True,
    "flops": functools.partial(attention_flops, causal=False),
}
CASES = [
    on_cpu("rel-pos", CONTENDERS, (25, 14, 14, 12, 64), **COMMON),
    on_gpu("rel-pos-global", CONTENDERS, (2, 64, 64, 12, 64), **COMMON),
    on_gpu("rel-pos-windows", CONTENDERS, (50, 14, 14, 12, 64), **COMMON),
]
