"""Steps that no machine here can run."""

import collections
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.cost.hlo import launches
from tests import compiler
from tests.distributed.abstract import abstract_model, exchanged, rehearsal
from tests.distributed.processes import hosts, mesh_of
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.tiny import LLAMA

PUBLISHED = Path(__file__).parents[1] / "published"
QUICKLY = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_disable_gpuasm_optimizations": True}
WEIGHTS_OF_80B = 79_674_391_296


def the_80b_on_64_devices():
    config = json.loads((PUBLISHED / "Qwen3-Next-80B-A3B-Instruct/config.json").read_text())
    held = rehearsal(abstract_model(config), mesh_of(1, 64)).held()
    cut, ids = abstract_model(config | {"num_hidden_layers": 4}), np.zeros((64, 4095), np.int32)
    batch = cut.prepare(input_ids=ids, labels=ids, segment_ids=ids)
    gradients, updates, _ = rehearsal(cut, mesh_of(1, 64)).compile(batch)
    updates_whole_weights = any(np.prod(shape) > 1 for _, shape in exchanged(updates))
    activations = [shape for _, shape in exchanged(gradients) if np.prod(shape) % 4095 == 0]
    return held, activations, updates_whole_weights


@pytest.mark.slow
def test_the_80b_is_split_over_64_devices_and_four_of_its_layers_compile():
    with hosts(1, devices=64) as run:
        [(held, exchanged_activations, updates_whole_weights)] = run(the_80b_on_64_devices)
    assert 1 <= held / (3 * 4 * WEIGHTS_OF_80B / 64) <= 1.1  # A weight and two moments.
    assert not exchanged_activations
    assert not updates_whole_weights


@pytest.mark.compile
@pytest.mark.hopper
@pytest.mark.early
def test_two_h100s_exchange_no_operand_of_a_kernel():
    """Qwen3.5 with experts has varlen attention, causal attention and the delta rule."""
    config = CONFIGS["qwen3_5_moe"]
    model = abstract_model(config | {"vision_config": config["vision_config"] | {"depth": 1}})
    arrays = prompts((900, (60, 60), 3), ((20, 30), 7))
    batch = model.prepare(**arrays, labels=arrays["input_ids"], pad_to=4096)
    step = rehearsal(model, compiler.absent_mesh(2, name="fsdp"))
    gradients = step.compile(batch, options=QUICKLY).gradients
    hlo = "".join(program.as_text() for program in gradients)
    assert {"attention_dkv", "delta_rule_gradients"} <= set(
        re.findall(r"(?:attention|delta_rule)_[a-z]+", hlo)
    )
    assert not any(launch.waits for program in gradients for launch in launches(program))
    sizes = collections.defaultdict(list)
    for kind, shape in exchanged(gradients):
        sizes[kind].append(np.prod(shape))
    # An all-reduce only adds up gradients. Every operand of a kernel is larger than any weight.
    assert sizes.keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    largest_weight = max(x.size for x in jax.tree.leaves(model))
    assert max(sizes["all-gather"] + sizes["reduce-scatter"]) <= largest_weight


@pytest.mark.slow
def test_a_block_is_gathered_again_for_the_backward_and_not_kept():
    model, ids = abstract_model(LLAMA | {"vocab_size": 90}, dtype="float32"), np.ones((2, 5), "i4")
    gradients, *_ = rehearsal(model, mesh_of(1, 2)).compile({"input_ids": ids, "labels": ids})
    gathers = exchanged(gradients).count(("all-gather", (48, 32)))
    assert gathers == 2 * LLAMA["num_hidden_layers"]
    # Nor does a forward pass hand on a copy of a weight: the only such result is a gradient.
    handed_on = [x.shape for program in gradients for x in program.out_info]
    assert handed_on.count((48, 32)) == LLAMA["num_hidden_layers"]
