"""The tower of Qwen2.5-VL-3B, cut to fewer blocks and given random weights, on one image."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np

from benchmarks.harness import Case, Contender, jitted

PUBLISHED = Path(__file__).parents[2] / "tests/published/Qwen2.5-VL-3B-Instruct/config.json"


def config_of(depth, width):
    """The last block sees the whole image, and the others a window each."""
    config = json.loads(PUBLISHED.read_text())
    config["vision_config"] |= {"depth": depth, "fullatt_block_indexes": [depth - 1]}
    if width:
        config["vision_config"] |= {"hidden_size": width, "intermediate_size": width}
    return config


def random_tensor(name, shape):
    """The same in every process, by its name in the tower."""
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    return values + 0.5 if len(shape) == 1 and name.endswith("weight") else (values - 0.5) / 16


def image(side, stretch=1):
    grid = np.array([[1, side // 14, int(stretch * side) // 14]])
    return 16 * random_tensor("pixels", (grid.prod(), 3 * 2 * 14 * 14)), grid


def brojax_tower(side, depth, width=None, stretch=1):
    import jax
    from flax import nnx

    import brojax
    from brojax.checkpoint._names import weights_on_disk
    from brojax.models.qwen_vl._patches import pack_patches

    model = nnx.eval_shape(lambda: brojax.from_config(config_of(depth, width), rngs=nnx.Rngs(0)))
    for weight in weights_on_disk(model, ()):
        (name, template), (piece,) = next(weight.templates()), weight.pieces
        if name.startswith("visual."):
            tensor = random_tensor(name.removeprefix("visual."), template.shape)
            tensor = tensor.reshape(len(tensor), -1).T if piece.axes else tensor
            weight.variable.set_value(jax.device_put(tensor))
    pixels, grid = image(side, stretch)
    patches, places = pack_patches([pixels], grid, model.config.vision)
    return jitted(lambda tower, x, places: tower(x)[0][places], model.visual, patches, places)


def transformers_tower(side, depth, width=None):
    import torch
    from transformers import Qwen2_5_VLConfig
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

    config = Qwen2_5_VLConfig(**config_of(depth, width)).vision_config
    tower = modeling.Qwen2_5_VisionTransformerPretrainedModel._from_config(
        config, dtype=torch.float32, attn_implementation="sdpa"
    ).eval()
    for name, weight in tower.named_parameters():
        weight.data = torch.from_numpy(random_tensor(name, tuple(weight.shape)))
    pixels, grid = map(torch.from_numpy, image(side))
    return torch.inference_mode()(lambda: [tower(pixels, grid).pooler_output])


BROJAX = Contender("brojax", brojax_tower)
TOY = {"side": 112, "depth": 2, "width": 64}
CASES = [
    Case(
        "qwen_vl/tower",
        [BROJAX, Contender("transformers", transformers_tower, peer=True)],
        size={"side": 896, "depth": 8},
        toy=TOY,
        rounds=3,
    ),
    # Compare the working memory. It does not depend on the depth, and the time does.
    Case(
        "qwen_vl/memory",
        [
            Contender(name, functools.partial(brojax_tower, stretch=stretch), compared=False)
            for name, stretch in {"2048 patches": 0.5, "4096 patches": 1, "8192 patches": 2}.items()
        ],
        size={"side": 896, "depth": 2},
        toy=TOY,
        rounds=1,
    ),
]
