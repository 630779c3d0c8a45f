"""The attention kernels at real models' shapes: lowered for CUDA, and compiled for sm_90a."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from brojax.pallas import attention
from tests import gates
from tests.pallas.attention_cases import forward_and_backward, operands


def shapes(*sizes, padded=False, packed=False, **options):
    key_mask = np.ones((sizes[0], sizes[2]), bool) if padded else None
    segment_ids = np.zeros(sizes[:2], np.int32) if packed else None
    return operands(*sizes, key_mask=key_mask, segment_ids=segment_ids, random=False, **options)


BIAS = jax.ShapeDtypeStruct((1, 8, 1024, 1024), jnp.bfloat16)

# Sizes are batch, queries, keys, heads, key heads and head size.
TRAINING = {
    "SmolLM2": shapes(8, 2048, 2048, 9, 3, 64, padded=True),
    "Qwen3": shapes(2, 4096, 4096, 32, 8, 128, padded=True, packed=True),
    "Qwen3-Next": shapes(1, 8192, 8192, 16, 2, 256, packed=True),
    "Qwen2.5-VL vision": shapes(1, 5476, 5476, 16, 16, 80, dtype=jnp.float16),
    "SAM ViT-B global": shapes(1, 4096, 4096, 12, 12, 64, grid=(64, 64)),
    "SAM ViT-H global": shapes(1, 4096, 4096, 16, 16, 80, grid=(64, 64)),
    "SAM ViT-H windows": shapes(25, 196, 196, 16, 16, 80, grid=(14, 14)),
    "softcap and bias": shapes(4, 1024, 1024, 8, 8, 128, softcap=50.0, bias=BIAS),
}
DECODING = {
    "SmolLM2": shapes(1, 1, 8192, 9, 3, 64, padded=True),
    "Qwen3": shapes(8, 4, 32768, 32, 8, 128, padded=True),
    "Qwen3-Next": shapes(1, 1, 32768, 16, 2, 256),
}
# The corners of what `obstacle` admits, where shared memory is tightest.
CORNERS = {
    "widest grid, head size 64": shapes(1, 9216, 9216, 2, 2, 64, grid=(96, 96)),
    "widest grid, head size 96": shapes(1, 6400, 6400, 2, 2, 96, grid=(80, 80)),
    "widest grid, head size 128": shapes(1, 4096, 4096, 2, 2, 128, grid=(64, 64)),
    "bias for each query": shapes(2, 300, 300, 2, 1, 256, bias=(2, 1, 300, 1)),
    "bias for each head": shapes(2, 1, 1, 2, 1, 64, bias=(1, 2, 1, 1)),
}


# Bytes that a thread may spill. These kernels keep 176 or 192 of their 240 registers in sums and
# scores, and a few scalars go to the stack.
SPILL_BUDGETS = {"Qwen3-Next": 16, "SAM ViT-H global": 32}
if jax.__version_info__ < (0, 12):
    # The same kernels need more registers as JAX 0.11 lowers them. At head size 256, most of the
    # spilled values are stored once before the loop and only read inside it.
    SPILL_BUDGETS = {"SmolLM2": 96, "Qwen3": 64, "Qwen3-Next": 336, "softcap and bias": 128}


def assert_sound(kernels, spill_budget=0):
    assert kernels
    for kernel in kernels:
        print(kernel)  # For the table in docs/kernels.md.
        assert kernel.wgmmas, kernel
        assert not kernel.serialised, kernel
        assert kernel.spilled_bytes <= spill_budget, kernel
        if kernel.name not in ("attention_decode", "attention_dbias"):
            # With fewer at launch, the workers would wait for ever for their extra registers.
            assert kernel.registers == 168, kernel


@pytest.mark.kernel
@pytest.mark.parametrize("name", TRAINING | CORNERS)
def test_training_lowers(name):
    kernels = gates.lower(forward_and_backward, *(TRAINING | CORNERS)[name])
    assert {"attention_forward", "attention_dq"} < set(kernels)


@pytest.mark.kernel
@pytest.mark.parametrize("name", DECODING)
def test_decoding_lowers(name):
    assert gates.lower(attention.decode, *DECODING[name][:5]) == ["attention_decode"]


@pytest.mark.compile
@pytest.mark.parametrize("name", TRAINING)
def test_training_compiles(name):
    compiled = gates.compile_for_h100(forward_and_backward, *TRAINING[name])
    assert_sound(compiled.kernels, SPILL_BUDGETS.get(name, 0))


@pytest.mark.compile
@pytest.mark.parametrize("name", DECODING)
def test_decoding_compiles(name):
    assert_sound(gates.compile_for_h100(attention.decode, *DECODING[name][:5]).kernels)


@pytest.mark.compile
def test_the_forward_copies_no_large_operand():
    hlo = gates.compile_for_h100(attention.forward, *TRAINING["Qwen3"][:5]).hlo
    makers = re.findall(r"= bf16\[\S* ([\w-]+)\(", hlo)
    assert set(makers) == {"parameter", "get-tuple-element"}


@pytest.mark.compile
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_two_cards_gather_no_operand(kind):
    mesh = gates.h100_mesh(2, kind)
    case = TRAINING["SmolLM2"]
    compiled = gates.compile_for_h100(forward_and_backward, *case, mesh=mesh, spec=jax.P("data"))
    assert len(compiled.kernels) == 3
    assert not compiled.collectives
