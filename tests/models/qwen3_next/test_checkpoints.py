import math
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import brojax
from brojax.checkpoint._names import weights_on_disk
from brojax.checkpoint._pieces import outline
from tests.support import assert_close
from tests.tiny import tiny_model
from tests.tiny_hybrids import PUBLISHED_80B, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT

WEIGHTS = "model.safetensors"


def test_the_80b_has_the_published_tensors_and_parameter_count():
    model = nnx.eval_shape(lambda: brojax.from_config(PUBLISHED_80B, rngs=nnx.Rngs(0)))
    assert sum(math.prod(x.shape) for x in jax.tree.leaves(model)) == 79_674_391_296

    tensors = outline(weights_on_disk(model, ()))
    assert sum(tensor.size for tensor in tensors.values()) == 79_674_391_296
    assert tensors["model.layers.47.mlp.experts.511.up_proj.weight"].shape == (512, 2048)
    listed = (PUBLISHED_80B / "tensor_names.txt").read_text().split()
    expected = {name for name in listed if not name.startswith("mtp.")}
    assert {re.sub(r"\.\d+\.", ".N.", name) for name in tensors} == expected


def fuse_experts(tensors, layer):
    prefix = f"model.layers.{layer}.mlp.experts."
    gate, up, down = (
        np.stack([tensors.pop(f"{prefix}{expert}.{name}_proj.weight") for expert in range(5)])
        for name in ("gate", "up", "down")
    )
    tensors |= {prefix + "gate_up_proj": np.concatenate([gate, up], 1), prefix + "down_proj": down}


@pytest.mark.parametrize("layout", ["separate", "fused", "nested"])
def test_a_save_keeps_the_layout_that_was_loaded_and_the_prediction_head(layout, tmp_path):
    model = tiny_model(QWEN3_5_MOE)
    brojax.save(model, tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    if layout != "separate":
        fuse_experts(tensors, 0)
        fuse_experts(tensors, 1)
    if layout == "nested":
        tensors = {re.sub("^model", "model.language_model", k): v for k, v in tensors.items()}
    tensors["mtp.layers.0.mlp.experts.3.up_proj.weight"] = np.arange(6, dtype=np.float32)
    save_file(tensors, tmp_path / WEIGHTS)

    loaded = brojax.load(tmp_path)
    assert_close(nnx.state(loaded, nnx.Param), nnx.state(model, nnx.Param), 0)
    brojax.save(loaded, tmp_path / "again")
    np.testing.assert_equal(load_file(tmp_path / "again" / WEIGHTS), tensors)


def test_a_missing_expert_is_named(tmp_path):
    brojax.save(tiny_model(QWEN3_NEXT), tmp_path)
    tensors, name = load_file(tmp_path / WEIGHTS), "model.layers.1.mlp.experts.3.up_proj.weight"
    del tensors[name]
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"lacks {name}$"):
        brojax.load(tmp_path)


def test_layer_types_win_over_the_interval():
    model = tiny_model(QWEN3_5, layer_types=["full_attention", "linear_attention"])
    assert [block.full_attention for block in model.model.layers] == [True, False]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_experts", 10**9),
        ("num_experts_per_tok", 6),
        ("linear_num_key_heads", 4),
        ("full_attention_interval", 0),
        ("layer_types", ["linear_attention", "sliding_attention"]),
        ("layer_types", ["linear_attention"]),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(ValueError, match=f"the config's {key} is"):
        tiny_model(QWEN3_NEXT, **{key: value})
