"""The gated delta rule, forward and backward, with heads of 128."""

import functools
import inspect

import numpy as np

from benchmarks.harness import Case, Contender, variant
from benchmarks.operations import in_jax, in_torch, require_gpu

WIDTH = 128


def both_ways(in_library, rule, tokens, key_heads, heads, dtype):
    """`rule` takes q, k, v, log_decay and beta, and returns the output and a state."""
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((2, 1, tokens, key_heads, WIDTH), np.float32)
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    v = rng.standard_normal((1, tokens, heads, WIDTH), np.float32)
    decay, beta = rng.random((2, 1, tokens, heads), np.float32)
    operands, dtypes = [*keys, v, -decay / 8, beta], [dtype] * 3 + ["float32"] * 2
    return in_library(lambda *x: rule(*x)[0], operands, dtype=dtypes, backward=True, cotangent=2)


def brojax_rule(tokens, times_longer=1, implementation=None, **size):
    from brojax import ops

    rule = functools.partial(ops.gated_delta_rule, implementation=implementation)
    return both_ways(in_jax, rule, times_longer * tokens, **size)


def transformers_rule(**size):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # Its wrapper would hand the call to flash-linear-attention wherever that is installed.
    return both_ways(in_torch, inspect.unwrap(torch_chunk_gated_delta_rule), **size)


def flash_linear_attention(**size):
    require_gpu()
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def rule(q, k, v, log_decay, beta):
        return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta)

    return both_ways(in_torch, rule, **size)


def flops(tokens, key_heads, heads, dtype):
    """Those of the token-by-token rule: three products with the state, and twice that backward."""
    return 3 * 3 * 2 * tokens * heads * WIDTH**2


BROJAX = Contender("brojax", brojax_rule)
ON_XLA = Contender("brojax on XLA", functools.partial(brojax_rule, implementation="xla"))
CPU_SIZE = {"tokens": 2048, "key_heads": 16, "heads": 16, "dtype": "float32"}
CPU_TOY = {"tokens": 80, "key_heads": 1, "heads": 1}
CASES = [
    Case(
        "delta_rule/cpu",
        [BROJAX, Contender("transformers", transformers_rule, peer=True)],
        size=CPU_SIZE,
        toy=CPU_TOY,
        flops=flops,
    ),
    Case(
        "delta_rule/scaling",
        [BROJAX, variant("10x the tokens", brojax_rule, times_longer=10)],
        size=CPU_SIZE,
        toy=CPU_TOY,
        rounds=3,
    ),
    *(
        Case(
            f"delta_rule/gpu_{tokens // 1024}k",
            [
                BROJAX,
                Contender("flash-linear-attention", flash_linear_attention, peer=True),
                ON_XLA,
            ],
            size={"tokens": tokens, "key_heads": 16, "heads": 32, "dtype": "bfloat16"},
            toy={"tokens": 80, "key_heads": 1, "heads": 2},
            platform="gpu",
            tolerance=3e-2,
            flops=flops,
        )
        for tokens in (8192, 32768)
    ),
]
