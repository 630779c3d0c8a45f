"""A SAM that sees 40 pixels as 5 cells, which its windows of 3 do not divide."""

import functools

import jax
import numpy as np
from PIL import Image

from tests.tiny import tiny_model

SIZE = {"image_size": 40, "patch_size": 8}
SAM = {
    "model_type": "sam",
    "vision_config": {
        "hidden_size": 24,
        "output_channels": 32,
        "num_pos_feats": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "mlp_dim": 40,
        "window_size": 3,
        "global_attn_indexes": [1],
        **SIZE,
    },
    "prompt_encoder_config": {"hidden_size": 32, **SIZE},
    "mask_decoder_config": {
        "hidden_size": 32,
        "mlp_dim": 48,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 24,
    },
}


@functools.cache
def _weights():
    # Biases of 1 would drown the prompts, and leave every mask full or empty.
    return jax.tree.map_with_path(
        lambda path, x: np.asarray(x) - ("bias" in jax.tree_util.keystr(path)), tiny_model(SAM)
    )


def tiny_sam():
    return jax.device_put(jax.tree.map(np.copy, _weights()))


def pixels(batch_size, height=40, width=40):
    return np.random.default_rng(1).standard_normal((batch_size, 3, height, width), np.float32)


def photo(height=45, width=70):
    return np.random.default_rng(2).integers(0, 256, (height, width, 3), np.uint8)


def write_masks(folder, counts=(3, 1, 2)):
    """For each count, a picture of that many bright bars, and their labels."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number, count in enumerate(counts):
        labels = np.zeros((60, 80), np.uint8)
        for i in range(count):
            labels[8 + 4 * number : 36 + 4 * number, 4 + 24 * i : 20 + 24 * i] = i + 1
        Image.fromarray(labels).save(folder / "masks" / f"{number}.png")
        Image.fromarray(labels > 0).convert("L").save(folder / "images" / f"{number}.jpg")
    return folder
