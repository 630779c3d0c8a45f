"""Causal attention over a batch, beside its peers and beside itself with a window."""

import functools

from benchmarks.cases.attention import attention_flops, cudnn_attention, on_cpu, on_gpu, torch_sdpa
from benchmarks.harness import Contender, variant
from benchmarks.operations import in_jax, in_torch, normals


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
    return in_jax(cudnn_attention(is_causal=True), normals(*[shape] * 3), **how)


def torch_causal(shape, **how):
    return in_torch(functools.partial(torch_sdpa, is_causal=True), normals(*[shape] * 3), **how)


BROJAX = Contender("brojax", brojax_causal)
TORCH = Contender("torch SDPA", torch_causal, peer=True)
CASES = [
    on_cpu(
        "causal",
        [BROJAX, Contender("jax.nn", xla_causal), TORCH],
        (1, 2048, 8, 64),
        backward=True,
        flops=attention_flops,
    ),
    on_cpu(
        "memory",
        [BROJAX, variant("8x the tokens", brojax_causal, times_longer=8)],
        (1, 2048, 8, 64),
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
        backward=True,
        rounds=3,
    ),
    *(
        on_gpu(
            f"{tokens}x{head_size}{'-backward' * backward}",
            [BROJAX, Contender("cuDNN", cudnn_causal), *[TORCH] * (head_size == 256)],
            (16384 // tokens, tokens, 2048 // head_size, head_size),
            backward=backward,
            flops=attention_flops,
        )
        for head_size in (64, 128, 256)
        for tokens in (1024, 16384)
        for backward in (False, True)
    ),
]
