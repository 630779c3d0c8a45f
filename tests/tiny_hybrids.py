"""The hybrids' configs for `tests.tiny.tiny_model`, and their layers with random weights."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from brojax import nn
from tests.tiny import LLAMA

PUBLISHED_80B = Path(__file__).parent / "published" / "Qwen3-Next-80B-A3B-Instruct"
QWEN3_5 = LLAMA | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "head_dim": 16,
    "rope_theta": 100.0,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "tie_word_embeddings": False,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 14,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
QWEN3_NEXT = QWEN3_5_MOE | {"model_type": "qwen3_next"}


def random_layer(cls, *args, **options):
    """Built without compiling an initialiser, and with no weight left at 0 or 1."""
    layer = nnx.eval_shape(lambda: cls(*args, **options, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jax.device_put(rng.normal(0, 0.3, x.shape).astype(x.dtype)), layer
    )


def with_long_memories(module):
    """Random decay rates forget within a few tokens, which would hide a wrong state."""
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, nn.GatedDeltaNet):
            layer.A_log.set_value(np.linspace(-5, 0, layer.num_heads).astype(layer.A_log.dtype))
    return module
