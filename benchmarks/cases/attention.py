"""Attention beside XLA's, cuDNN's and torch's, and beside itself where a mask should save work.

A size's `shape` is q's. Cases on a GPU are in bfloat16, and those on a CPU in float32.
"""

import functools

import numpy as np

from benchmarks.harness import Case, Contender, jitted


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def in_jax(function, operands, *, dtype, backward):
    """With `backward`, the first operand also serves as the cotangent."""
    import jax
    import jax.numpy as jnp

    def both_ways(g, *operands):
        out, pull_back = jax.vjp(function, *operands)
        return out, pull_back(g)

    operands = [jnp.asarray(x, dtype) for x in operands]
    return jitted(both_ways, operands[0], *operands) if backward else jitted(function, *operands)


def in_torch(function, operands, *, dtype, backward):
    import torch

    device = "cuda" if dtype == "bfloat16" and torch.cuda.is_available() else "cpu"
    operands = [torch.from_numpy(x).to(device, getattr(torch, dtype)) for x in operands]
    operands = [x.requires_grad_(backward) for x in operands]

    def run():
        out = function(*operands)
        grads = torch.autograd.grad(out, operands, operands[0].detach()) if backward else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return [out, *grads]

    return run


def torch_sdpa(q, k, v, **options):
    from torch.nn.functional import scaled_dot_product_attention

    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def cudnn_attention():
    import jax

    if jax.default_backend() != "gpu":
        raise NotImplementedError("cuDNN needs a GPU")
    return functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


# Causal attention over a batch.


def brojax_causal(shape, window=None, times_longer=1, **how):
    from brojax import ops

    shape = (shape[0], shape[1] * times_longer, *shape[2:])
    function = functools.partial(ops.attention, causal=True, window=window)
    return in_jax(function, normals(*[shape] * 3), **how)


def xla_causal(shape, **how):
    import jax

    function = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    return in_jax(function, normals(*[shape] * 3), **how)


def cudnn_causal(shape, **how):
    function = functools.partial(cudnn_attention(), is_causal=True)
    return in_jax(function, normals(*[shape] * 3), **how)


def torch_causal(shape, **how):
    return in_torch(functools.partial(torch_sdpa, is_causal=True), normals(*[shape] * 3), **how)


def attention_flops(shape, backward, causal=True, **_):
    batch, *tokens, heads, head_size = shape
    pairs = batch * heads * np.prod(tokens) ** 2 / (2 if causal else 1)
    return (14 if backward else 4) * pairs * head_size


# Sequences laid end to end: `shape[0]` of them, of `shape[1]` tokens or, if `ragged`, up to that.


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
    cudnn = functools.partial(cudnn_attention(), is_causal=causal)
    operands, offsets = packed_inputs(shape, ragged)
    lengths = np.diff(offsets)
    rows = np.minimum(offsets[:-1, None] + np.arange(shape[1]), offsets[-1] - 1)
    real = np.nonzero(np.arange(shape[1]) < lengths[:, None])

    def attend(*qkv):
        if not ragged:
            return cudnn(*(x.reshape(shape) for x in qkv)).reshape(qkv[0].shape)
        padded = (x[rows] for x in qkv)
        return cudnn(*padded, query_seq_lengths=lengths, key_value_seq_lengths=lengths)[real]

    return in_jax(attend, operands, **how)


def torch_varlen(shape, ragged, causal, **how):
    import torch
    from torch.nn.attention.varlen import varlen_attn

    if not torch.cuda.is_available():
        raise NotImplementedError("torch's varlen attention needs a GPU")
    operands, offsets = packed_inputs(shape, ragged)
    offsets, window = torch.from_numpy(offsets).cuda(), (-1, 0 if causal else -1)

    def attend(q, k, v):
        return varlen_attn(q, k, v, offsets, offsets, shape[1], shape[1], window_size=window)

    return in_torch(attend, operands, **how)


def torch_batch(shape, ragged, causal, **how):
    function = functools.partial(torch_sdpa, is_causal=causal)
    return in_torch(function, normals(*[shape] * 3), **how)


# SAM's attention over a square grid.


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


# One new token against a cache. Here `shape` is the cache's.


def brojax_decode(shape, heads, dtype, share_filled=1):
    import jax.numpy as jnp

    from brojax import ops

    batch, slots, _, head_size = shape
    operands = (jnp.asarray(x, dtype) for x in normals((batch, 1, heads, head_size), shape, shape))
    return jitted(ops.decode_attention, *operands, np.full(batch, int(slots * share_filled)))


def copy_one_cache(shape, heads, dtype):
    """Reading one cache and writing it moves as many bytes as reading both."""
    return in_jax(lambda cache: -cache, normals(shape), dtype=dtype, backward=False)


def variant(name, setup, **changes):
    """A contender that does other work than the first."""
    return Contender(name, functools.partial(setup, **changes), compared=False)


def on_cpu(name, contenders, shape, toy, *, rounds=5, flops=None, **size):
    size = {"shape": shape, "dtype": "float32", **size}
    return Case(f"attention/{name}", contenders, size, {"shape": toy}, rounds=rounds, flops=flops)


def on_gpu(name, contenders, shape, toy, *, flops=None, bytes_moved=None, **size):
    size = {"shape": shape, "dtype": "bfloat16", **size}
    rates = {"flops": flops, "bytes_moved": bytes_moved}
    return Case(f"attention/gpu/{name}", contenders, size, {"shape": toy}, "gpu", 3e-2, **rates)


TOY, TOY_GRID = (2, 64, 2, 16), (2, 4, 4, 2, 16)
CAUSAL = Contender("brojax", brojax_causal)
TORCH_CAUSAL = Contender("torch SDPA", torch_causal, peer=True)
VARLEN = Contender("brojax", brojax_varlen)
VARLEN_PEERS = [Contender("cuDNN", cudnn_padded), Contender("torch", torch_varlen, peer=True)]
REL_POS = [Contender("brojax", brojax_rel_pos), Contender("torch SDPA", torch_rel_pos, peer=True)]
VISION_WINDOWS = {"ragged": False, "causal": False, "backward": True}
grid_flops = functools.partial(attention_flops, causal=False)

CASES = [
    on_cpu(
        "causal",
        [CAUSAL, Contender("jax.nn", xla_causal), TORCH_CAUSAL],
        (1, 2048, 8, 64),
        TOY,
        backward=True,
        flops=attention_flops,
    ),
    on_cpu(
        "memory",
        [CAUSAL, variant("8x the tokens", brojax_causal, times_longer=8)],
        (1, 2048, 8, 64),
        TOY,
        backward=True,
        rounds=1,
    ),
    on_cpu(
        "window",
        [
            Contender("brojax", functools.partial(brojax_causal, window=256)),
            variant("no window", brojax_causal),
        ],
        (1, 8192, 4, 64),
        TOY,
        backward=True,
        rounds=3,
    ),
    on_cpu(
        "packed",
        [VARLEN, Contender("segment ids", brojax_segments), Contender("a batch", brojax_batch)],
        (64, 512, 4, 64),
        TOY,
        ragged=False,
        causal=True,
        backward=True,
        rounds=3,
    ),
    on_cpu(
        "vision-windows",
        [VARLEN, Contender("torch SDPA", torch_batch, peer=True)],
        (64, 64, 16, 80),
        TOY,
        flops=attention_flops,
        **VISION_WINDOWS,
    ),
    on_cpu("rel-pos", REL_POS, (25, 14, 14, 12, 64), TOY_GRID, backward=True, flops=grid_flops),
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
    *(
        on_gpu(
            f"{tokens}x{head_size}{'-backward' * backward}",
            [CAUSAL, Contender("cuDNN", cudnn_causal), *[TORCH_CAUSAL] * (head_size == 256)],
            (16384 // tokens, tokens, 2048 // head_size, head_size),
            TOY,
            backward=backward,
            flops=attention_flops,
        )
        for tokens, head_size in [(1024, 64), (16384, 64), (1024, 128), (16384, 128), (4096, 256)]
        for backward in (False, True)
    ),
    on_gpu("vision-windows", [VARLEN, *VARLEN_PEERS], (256, 64, 16, 80), TOY, **VISION_WINDOWS),
    on_gpu(
        "documents",
        [VARLEN, *VARLEN_PEERS],
        (32, 2048, 16, 128),
        TOY,
        ragged=True,
        causal=True,
        backward=True,
    ),
    *(
        on_gpu(f"rel-pos-{name}", REL_POS, shape, TOY_GRID, backward=True, flops=grid_flops)
        for name, shape in {"global": (2, 64, 64, 12, 64), "windows": (50, 14, 14, 12, 64)}.items()
    ),
    on_gpu(
        "decode",
        [Contender("brojax", brojax_decode), variant("a copy", copy_one_cache)],
        (16, 16384, 8, 128),
        TOY,
        heads=32,
        bytes_moved=lambda shape, **_: 2 * 2 * np.prod(shape),
    ),
]
