"""The least that each part of a step has to do, worked out from its weights' shapes alone.

A matrix takes one product in decoding and three in training. Each is a launch that moves its two
operands and its result once: weights as they are held, and activations in bfloat16. Everything
else is taken to be fused into these, except that the scores of attention count as arithmetic.
"""

import collections
import math
import re
from typing import NamedTuple

import jax
from flax import nnx

from benchmarks.cost.models import CACHED, OBJECTS, PATCHES, TOKENS
from brojax import nn
from brojax.pallas._launch import size_in_bytes
from brojax.training._variables import named_variables

PIXELS = PATCHES**2


class Floor(NamedTuple):
    launches: int = 0
    bytes: float = 0
    flops: float = 0

    def __add__(self, other):
        return Floor(*(a + b for a, b in zip(self, other, strict=True)))


def of_training(model):
    """By part."""
    weights = sum(x.size for x in jax.tree.leaves(model))
    # AdamW reads a weight, its gradient and two moments, and writes all but the gradient.
    update = Floor(1, 7 * 4 * weights)
    return _of_products(model, TOKENS, TOKENS / 2, products=3) | {"update": update}


def of_decoding(model, cache):
    floors = _of_products(model, 1, CACHED, products=1)
    for layer in cache.layers:
        if isinstance(layer, nn.KVCache):
            floors["self_attention"] += Floor(1, size_in_bytes(layer))
        else:  # A state is written back whole.
            floors["delta_net"] += Floor(1, 2 * size_in_bytes(layer))
    return {part: floor for part, floor in floors.items() if part != "vision_tower"}


def _of_products(model, tokens, keys, *, products):
    floors, variables = collections.defaultdict(Floor), named_variables(model)
    weights = {name: variable.get_raw_value() for name, _, variable in variables}
    if "lm_head.kernel" not in weights and "model.embed_tokens.embedding" in weights:
        weights["lm_head.kernel"] = weights["model.embed_tokens.embedding"]
    for name, weight in weights.items():
        if not name.endswith(("kernel", "_proj")) or re.search("conv1d|prompt_encoder", name):
            continue
        part, rows, seen = _use(name, model, tokens, keys)
        count = weight.shape[0] if ".experts." in name else 1
        depth, width = weight.size // weight.shape[-1] // count, weight.shape[-1]
        if "upscale" in name:
            depth, width = weight.shape[0], math.prod(weight.shape[1:])
        moved = size_in_bytes(weight) * min(rows / count, 1) + 2 * rows * (depth + width)
        flops = 2 * rows * depth * (width + 2 * seen)
        floors[part] += Floor(products, products * moved, products * flops)
    return floors


def _use(name, model, tokens, keys):
    """A matrix's part, its rows and, if it follows attention, the keys that each row has seen."""
    top_k = next(
        (x.top_k for _, x in nnx.iter_modules(model) if isinstance(x, nn.MixtureOfExperts)), 0
    )
    uses = {
        r"visual.blocks.1.attn.proj": ("vision_tower", PIXELS, PIXELS),
        r"visual.*attn.proj": ("vision_tower", PIXELS, 8 * 8),
        r"visual.merger": ("vision_tower", PIXELS // 4, 0),
        r"visual": ("vision_tower", PIXELS, 0),
        r"vision_encoder.layers.2.attn.proj": ("image_encoder", PIXELS, PIXELS),
        r"vision_encoder.*attn.proj": ("image_encoder", PIXELS, 14 * 14),
        r"vision_encoder": ("image_encoder", PIXELS, 0),
        r"layers.0.*(to_image.[kv]_|to_token.q_)": ("mask_decoder", PIXELS, 0),  # For all objects.
        r"upscale_conv2": ("mask_decoder", 4 * OBJECTS * PIXELS, 0),
        r"upscale|to_image.[kv]_|to_token.(q|out)_": ("mask_decoder", OBJECTS * PIXELS, 0),
        r"mask_decoder": ("mask_decoder", OBJECTS, 0),
        r"self_attn.o_proj": ("self_attention", tokens, keys),
        r"self_attn": ("self_attention", tokens, 0),
        r"linear_attn.out_proj": ("delta_net", tokens, 1.5 * 128),  # Three products with a state.
        r"linear_attn": ("delta_net", tokens, 0),
        r"mlp.experts": ("experts", tokens * top_k, 0),
        r"mlp": ("experts" if top_k else "mlp", tokens, 0),
        r"lm_head": ("head", tokens, 0),
    }
    return next(use for pattern, use in uses.items() if re.search(pattern, name))
