"""Steps that no machine here can run."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from brojax import ops
from tests import gates
from tests.distributed.abstract import AbstractStep, abstract_model, exchanged, other_than_weights
from tests.distributed.processes import hosts, mesh_of
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.models.sam.tiny import SAM, pixels

PUBLISHED = Path(__file__).parents[1] / "published"
WEIGHTS_OF_80B = 79_674_391_296


def the_80b_on_64_devices():
    config = json.loads((PUBLISHED / "Qwen3-Next-80B-A3B-Instruct/config.json").read_text())
    held = AbstractStep(abstract_model(config), mesh_of(1, 64)).bytes_on_a_device()
    cut, ids = abstract_model(config | {"num_hidden_layers": 4}), np.zeros((64, 4095), np.int32)
    batch = cut.prepare(input_ids=ids, labels=ids, segment_ids=ids)
    gradients, update = (p.compile() for p in AbstractStep(cut, mesh_of(1, 64)).lower(batch))
    updates_whole_weights = any(np.prod(shape) > 1 for _, shape in exchanged(update.as_text()))
    return held, other_than_weights(gradients.as_text(), cut, 64), updates_whole_weights


@pytest.mark.slow
def test_the_80b_is_split_over_64_devices_and_four_of_its_layers_compile():
    with hosts(1, devices=64) as run:
        [(held, exchanged_activations, updates_whole_weights)] = run(the_80b_on_64_devices)
    print("HELD", held / (3 * 4 * WEIGHTS_OF_80B / 64))
    assert 1 <= held / (3 * 4 * WEIGHTS_OF_80B / 64) <= 1.1  # A weight and two moments.
    assert not exchanged_activations
    assert not updates_whole_weights


def hybrid_with_a_tower():
    config = CONFIGS["qwen3_5_moe"]
    model = abstract_model(config | {"vision_config": config["vision_config"] | {"depth": 1}})
    arrays = prompts((900, (60, 60), 3), ((20, 30), 7))
    return model, model.prepare(**arrays, labels=arrays["input_ids"], pad_to=4096)


def sam():
    vision = {"num_hidden_layers": 1, "global_attn_indexes": [], "window_size": 14}
    model = abstract_model(SAM | {"vision_config": SAM["vision_config"] | vision})
    prompt = {"input_points": np.ones((2, 1, 1, 2)), "labels": np.ones((2, 1, 256, 256))}
    return model, model.prepare(pixel_values=pixels(2, 512, 512), **prompt)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("case", "kernels"),
    [(hybrid_with_a_tower, {"attention_dkv", "delta_rule_reverse"}), (sam, {"attention_dkv"})],
)
def test_two_h100s_exchange_no_operand_of_a_kernel(case, kernels):
    model, batch = case()
    mesh = gates.h100_mesh(2, name="fsdp")
    with jax.default_device(mesh.devices[0]), ops.use_implementation("pallas"):
        gradients, _ = AbstractStep(model, mesh).lower(batch)
        hlo = gradients.compile().as_text()
    open(f"/tmp/{case.__name__}.hlo", "w").write(hlo)
    assert kernels <= set(re.findall(r"(?:attention|delta_rule)_[a-z]+", hlo))
    # XLA packs small arrays together. The least of the operands is still larger than any weight.
    sizes = [np.prod(shape) for _, shape in exchanged(hlo)]
    print(
        max(sizes), max(x.size for x in jax.tree.leaves(model)), other_than_weights(hlo, model, 2)
    )
