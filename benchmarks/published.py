"""Models of published shapes, with random weights that are alike in brojax and transformers."""

import functools
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY_SMOLLM2 = {"num_hidden_layers": 1, "hidden_size": 36, "intermediate_size": 32}
PERIOD = 1_048_573  # A prime, so that no two rows of a weight are alike.


def published_config(name):
    folder = Path(__file__).parents[1] / "tests/published" / name
    return json.loads((folder / "config.json").read_text())


def merged(config, changes):
    return config | {
        key: config[key] | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }


@functools.cache
def noise():
    return 2 * np.random.default_rng(0).random(2 * PERIOD, np.float32) - 1


def repeating_noise(name, shape, scale=1.0, mean=0.0, dtype="float32"):
    """Uniform within `scale` of `mean`. Drawing billions of values would take a minute."""
    start = zlib.crc32(name.encode()) % PERIOD
    period = mean + scale * noise()[start : start + min(math.prod(shape), PERIOD)]
    return np.resize(period.astype(dtype), shape)


def random_weight(name, shape, dtype="float32"):
    """By a tensor's name and shape in transformers.

    Blocks add little to the stream, and delta nets forget slowly. Otherwise a deep model is so
    chaotic that bfloat16's rounding moves its gradients by a third.
    """
    if len(shape) > 1:
        damping = (
            16 if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")) else 1
        )
        return repeating_noise(name, shape, math.prod(shape[1:]) ** -0.5 / damping, dtype=dtype)
    mean = {"weight": 0.5, "A_log": -4.0}.get(name.rpartition(".")[2], 0.0)
    return repeating_noise(name, shape, 0.1, mean, dtype)


def brojax_model(config, *, only="", **dtypes):
    """The weights whose names do not start with `only` stay abstract."""
    import jax
    from flax import nnx

    import brojax
    from brojax.checkpoint._names import weights_on_disk
    from brojax.checkpoint._pieces import outline, region

    def read(name, shape, dtype, index=None):
        return random_weight(name, shape, dtype)[index or ...]

    def fill(weight):
        dtype = weight.variable.dtype
        tensors = {
            name: SimpleNamespace(read=functools.partial(read, name, like.shape, dtype))
            for name, like in outline([weight]).items()
        }
        value = weight.assemble(tensors, dtype, region(weight.variable.shape))
        weight.variable.set_value(jax.device_put(value))

    model = nnx.eval_shape(lambda: brojax.from_config(config, rngs=nnx.Rngs(0), **dtypes))
    # This name picks the layout that transformers has in memory, where there is a tower.
    nested = ["model.language_model.norm.weight"] if "vision_config" in config else []
    weights = [w for w in weights_on_disk(model, nested) if w.pieces[0].name.startswith(only)]
    with ThreadPoolExecutor(8) as pool:  # Transposing is slow.
        list(pool.map(fill, weights))
    return model


def smollm2(toy):
    """The pretrained model in float32 or, since that takes seconds to load, a tiny one."""
    import brojax

    if not toy:
        return brojax.load(SMOLLM2, dtype="float32")
    return brojax_model(published_config("SmolLM2-135M-Instruct") | TOY_SMOLLM2)


def fill_torch_weights(named_weights):
    import torch

    for name, weight in named_weights:
        weight.data.copy_(torch.from_numpy(random_weight(name, tuple(weight.shape))))
