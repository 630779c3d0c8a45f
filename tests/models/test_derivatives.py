"""Forward mode and second derivatives of whole models, against differences in float64."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from brojax.models._blocks import rematerializing
from tests.derivatives import (
    assert_along,
    autodiff,
    forward_over_reverse,
    mixed_slope,
    reverse_over_forward,
    reverse_over_reverse,
    sampled,
    slope,
)
from tests.models.float64 import in_float64
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.models.sam.tiny import pixels, tiny_sam
from tests.tiny import LLAMA, QWEN3_MOE, tiny_model, token_ids
from tests.tiny_hybrids import QWEN3_NEXT, with_long_memories


def text_model(config, **changes):
    model, ids = with_long_memories(tiny_model(config, **changes)), token_ids(2, 6)
    return model, {"input_ids": ids, "labels": ids, "attention_mask": np.tri(2, 6, 3, int)}


def adapted():
    model, batch = text_model(LLAMA, num_hidden_layers=1)
    brojax.quantize(model)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    adapters, rng = nnx.state(model, nnx.LoRAParam), np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), adapters))
    return model, batch


def qwen_vl(name):
    model, arrays = tiny_model(CONFIGS[name]), prompts([1, (2, 4), 3])
    labels = np.where(arrays["mm_token_type_ids"], -100, arrays["input_ids"])
    return model, model.prepare(**arrays, labels=labels)


def sam():
    model, labels = tiny_sam(), np.random.default_rng(0).random((1, 1, 20, 20), np.float32)
    return model, model.prepare(pixel_values=pixels(1), input_points=[[[[9, 20]]]], labels=labels)


# Every run takes the hybrid, which has attention, the delta rule and experts.
MODELS = {
    "llama": functools.partial(text_model, LLAMA, num_hidden_layers=1),
    "qwen3_moe": functools.partial(text_model, QWEN3_MOE, num_hidden_layers=1),
    "qwen3_next": functools.partial(text_model, QWEN3_NEXT),
    "qwen2_5_vl": functools.partial(qwen_vl, "qwen2_5_vl"),
    "qwen3_vl": functools.partial(qwen_vl, "qwen3_vl"),
    "sam": sam,
    "int8 with LoRA": adapted,
}


@functools.cache
def problem(name):
    """A loss, its weights, two directions, and its slopes along the first and along both."""
    model, batch = MODELS[name]()
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    rng = np.random.default_rng(0)
    v, u = (jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), weights) for _ in "vu")

    def loss(weights):
        with rematerializing(name == "int8 with LoRA"):
            return nnx.merge(graph, weights, rest).loss(**batch)

    exact = in_float64(autodiff(loss), weights)

    def moved(a, b):
        def move(x, v, u):
            return np.asarray(x) + a * v.astype(float) + b * u.astype(float)

        return exact(jax.tree.map(move, weights, v, u))

    return loss, weights, v, u, slope(lambda a: moved(a, 0)), mixed_slope(moved)


@pytest.mark.parametrize(
    "name", [sampled(name, id=name, always=name == "qwen3_next") for name in MODELS]
)
def test_jvp_and_the_gradient_of_it_under_autodiff(name):
    loss, weights, v, u, first, second = problem(name)
    jvp, product = jax.jit(functools.partial(reverse_over_forward, autodiff(loss)))(weights, v)
    assert_along(jvp, 1, first, "jvp")
    assert_along(product, u, second, "the gradient of jvp")


@pytest.mark.all_derivatives
@pytest.mark.parametrize("mode", [forward_over_reverse, reverse_over_reverse])
@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives_through_the_ops_own_backwards(name, mode):
    loss, weights, v, u, first, second = problem(name)
    gradient, product = jax.jit(functools.partial(mode, loss))(weights, v)
    assert_along(gradient, v, first, "the gradient")
    assert_along(product, u, second, "the Hessian's product")
