"""The models whose steps are costed: published widths, a few layers, and no values."""

from typing import NamedTuple

import numpy as np
from flax import nnx

import brojax
from benchmarks.published import merged, published_config

TOKENS = 8192  # In the one row of a train step.
CACHED = 4096  # Slots of the cache in decoding, all taken as filled.
PATCHES = 64  # Along each side of an image.
OBJECTS = 8


class Subject(NamedTuple):
    published: str
    changes: dict

    @property
    def layers(self):
        key = "num_hidden_layers"
        return self.changes.get(key) or self.changes["vision_config"][key]

    def build(self, param_dtype):
        config = merged(published_config(self.published), self.changes)
        types = {"dtype": "bfloat16", "param_dtype": param_dtype}
        return nnx.eval_shape(lambda: brojax.from_config(config, **types, rngs=nnx.Rngs(0)))


_WIDTHS_OF_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
_TWO_LAYERS = {"num_hidden_layers": 2}
SUBJECTS = {
    "Qwen3-0.6B": Subject("Qwen3-0.6B", _TWO_LAYERS),
    "Qwen3-8B": Subject("Qwen3-0.6B", _TWO_LAYERS | _WIDTHS_OF_8B | {"tie_word_embeddings": False}),
    "Qwen2.5-VL-7B": Subject(
        "Qwen2.5-VL-7B-Instruct",
        _TWO_LAYERS | {"vision_config": {"depth": 2, "fullatt_block_indexes": [1]}},
    ),
    "Qwen3-Next-80B": Subject("Qwen3-Next-80B-A3B-Instruct", {"num_hidden_layers": 4}),
    "SAM ViT-B": Subject(
        "sam-vit-base", {"vision_config": {"num_hidden_layers": 3, "global_attn_indexes": [2]}}
    ),
}


def batch_for(model):
    if not isinstance(model, brojax.models.LanguageModel):
        side = model.config.vision_config.image_size
        return {
            "pixel_values": np.zeros((1, 3, side, side), np.float32),
            "input_boxes": np.zeros((1, OBJECTS, 4), np.float32),
            "labels": np.zeros((1, OBJECTS, side // 4, side // 4), bool),
        }
    ids, images = np.zeros((1, TOKENS), np.int32), {}
    if hasattr(model.config, "image_token_id"):
        ids[:, 1 : 1 + PATCHES**2 // 4] = model.config.image_token_id
        images["pixel_values"] = np.zeros((PATCHES**2, 3 * 2 * 14 * 14), np.float32)
        images["image_grid_thw"] = np.array([[1, PATCHES, PATCHES]])
    return model.prepare(input_ids=ids, labels=ids, **images)
