"""The gated delta rule, forward and backward, with heads of 128."""

import importlib.util
import inspect

import numpy as np

from benchmarks.harness import Case, Contender, jitted

WIDTH = 128


def operands(tokens, key_heads, heads):
    """q, k, v, log_decay and beta, then the output's cotangent."""
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((2, 1, tokens, key_heads, WIDTH), np.float32)
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    v, dout = rng.standard_normal((2, 1, tokens, heads, WIDTH), np.float32)
    decay, beta = rng.random((2, 1, tokens, heads), np.float32)
    return *keys, v, -decay / 8, beta, dout


def brojax_rule(tokens, key_heads, heads, dtype, implementation=None):
    import jax

    from brojax import ops

    def forward_and_backward(*arrays):
        def rule(*operands):
            return ops.gated_delta_rule(*operands, implementation=implementation)[0]

        out, backward = jax.vjp(rule, *arrays[:5])
        return out, backward(arrays[5])

    arrays = operands(tokens, key_heads, heads)
    return jitted(forward_and_backward, *(x.astype(dtype) if x.ndim == 4 else x for x in arrays))


def brojax_ten_times(tokens, **size):
    return brojax_rule(10 * tokens, **size)


def brojax_on_xla(**size):
    return brojax_rule(**size, implementation="xla")


def torch_rule(rule, device, tokens, key_heads, heads, dtype):
    import torch

    arrays = (torch.from_numpy(x).to(device) for x in operands(tokens, key_heads, heads))
    *inputs, dout = (x.to(getattr(torch, dtype)) if x.ndim == 4 else x for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]

    def run():
        out, _ = rule(*inputs)
        grads = torch.autograd.grad(out, inputs, dout)
        if device == "cuda":
            torch.cuda.synchronize()
        return [out.detach(), *grads]

    return run


def transformers_rule(**size):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # Its wrapper would hand the call to flash-linear-attention wherever that is installed.
    return torch_rule(inspect.unwrap(torch_chunk_gated_delta_rule), "cpu", **size)


def flash_linear_attention(**size):
    import torch

    if not (torch.cuda.is_available() and importlib.util.find_spec("fla")):
        raise ImportError("needs flash-linear-attention and a GPU")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def rule(q, k, v, log_decay, beta):
        return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta)

    return torch_rule(rule, "cuda", **size)


def flops(tokens, key_heads, heads, dtype):
    """Those of the token-by-token rule: three products with the state, and twice that backward."""
    return 3 * 3 * 2 * tokens * heads * WIDTH**2


BROJAX = Contender("brojax", brojax_rule)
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
        [BROJAX, Contender("10x the tokens", brojax_ten_times, compared=False)],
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
                Contender("brojax on XLA", brojax_on_xla),
            ],
            size={"tokens": tokens, "key_heads": 16, "heads": 32, "dtype": "bfloat16"},
            toy={"tokens": 80, "key_heads": 1, "heads": 2},
            platform="gpu",
            tolerance=2e-2,
            flops=flops,
        )
        for tokens in (8192, 32768)
    ),
]
