import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from brojax import nn
from brojax.ops._grouped._slots import Slots, choose_tiling
from tests import cards
from tests.support import assert_close, assert_same_gradients_on_a_mesh, normal
from tests.tiny_hybrids import random_layer

WIDTH, HIDDEN = 12, 10


@pytest.fixture(params=["cpu", "accelerator"])
def each_tiling(request):
    with contextlib.nullcontext() if request.param == "cpu" else cards.tracing_for():
        yield


def build(**options):
    return random_layer(nn.MixtureOfExperts, WIDTH, HIDDEN, **options)


def every_expert(layer, x):
    """Runs all the experts on all the tokens, and keeps the likeliest."""
    probability = jax.nn.softmax(x @ layer.gate.kernel[...])
    shares = probability * (probability >= jnp.sort(probability)[..., -layer.top_k, None])
    if layer.renormalize:
        shares /= shares.sum(-1, keepdims=True)
    both = jnp.einsum("...c,ecf->...ef", x, layer.experts.gate_up_proj[...])
    hidden = jax.nn.silu(both[..., :HIDDEN]) * both[..., HIDDEN:]
    y = jnp.einsum("...e,...ei,eic->...c", shares, hidden, layer.experts.down_proj[...])
    if (mlp := layer.shared_expert) is None:
        return y
    hidden = jax.nn.silu(x @ mlp.gate_proj.kernel[...]) * (x @ mlp.up_proj.kernel[...])
    gate = jax.nn.sigmoid(x @ layer.shared_expert_gate.kernel[...])
    return y + gate * (hidden @ mlp.down_proj.kernel[...])


def with_gradients(function):
    def run(layer, x):
        y, backward = jax.vjp(function, layer, x)
        return y, backward(normal(1, *y.shape).astype(y.dtype))

    return jax.jit(run)


@pytest.mark.usefixtures("each_tiling")
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        pytest.param((3, 150), {"num_experts": 40, "top_k": 2, "shared_features": 6}, id="tiles"),
        pytest.param((), {"num_experts": 9, "top_k": 3, "renormalize": False}, id="decoding"),
    ],
)
def test_result_and_gradients_equal_those_of_running_every_expert(batch, options):
    ours, reference = with_gradients(lambda layer, x: layer(x)), with_gradients(every_expert)
    layer, x = build(**options), normal(0, *batch, WIDTH)
    assert_close(ours(layer, x), reference(layer, x), 2e-5)

    # Nearly equal tokens all choose the same experts, and none may be dropped.
    x = 0.01 * np.asarray(x) + np.linspace(-1, 1, WIDTH, dtype=np.float32)
    assert_close(ours(layer, x), reference(layer, x), 2e-5)


@pytest.mark.usefixtures("each_tiling")
def test_the_routing_that_needs_the_most_padding_fits():
    experts = 33
    tiling = choose_tiling(experts * 17, experts, for_kernels=False)
    chosen = np.tile(np.arange(experts), tiling.rows + 1)[:, None]
    slots = jax.device_get(jax.jit(Slots.assign, static_argnums=(1, 2))(chosen, experts, tiling))
    np.testing.assert_array_equal(slots.pairs.ravel()[slots.of_pairs[:, 0]], np.arange(len(chosen)))
    np.testing.assert_array_equal(slots.groups[slots.of_pairs // tiling.rows], chosen)
    assert slots.filled == 2 * experts <= len(slots.groups)


def test_bfloat16_activations_train_float32_weights():
    # With every expert chosen, rounding cannot change the routing.
    layer, x = build(num_experts=3, top_k=3, dtype=jnp.bfloat16), normal(0, 20, WIDTH)
    y, gradients = with_gradients(lambda layer, x: layer(x))(layer, x)
    assert y.dtype == jnp.bfloat16
    assert {g.dtype for g in jax.tree.leaves(gradients)} == {np.dtype(np.float32)}
    assert_close((y, gradients), with_gradients(every_expert)(layer, x), 3e-2)


def test_a_token_that_is_nan_spoils_no_other():
    layer, x = build(num_experts=4, top_k=2), np.array(normal(0, 20, WIDTH))
    x[0] = np.nan
    y = np.asarray(jax.jit(lambda layer: layer(x))(layer))
    np.testing.assert_array_equal(np.isnan(y).any(1), np.arange(20) == 0)


@pytest.mark.usefixtures("each_tiling")
@pytest.mark.parametrize("tokens", [1, 4096])
def test_no_value_grows_as_tokens_by_experts_by_width(tokens):
    experts, width = 256, 128
    layer = nnx.eval_shape(
        lambda: nn.MixtureOfExperts(width, width, num_experts=experts, top_k=2, rngs=nnx.Rngs(0))
    )
    x = jax.ShapeDtypeStruct((tokens, width), jnp.float32)
    program = jax.make_jaxpr(jax.value_and_grad(lambda layer, x: layer(x).sum(), (0, 1)))(layer, x)
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", str(program))}
    shapes -= {weight.shape for weight in jax.tree.leaves(layer)}
    assert (tokens, 2, width) in shapes
    assert max(map(np.prod, shapes)) <= max(tokens * experts * width / 32, 2 * width * 2 * width)


def test_the_balance_loss_pools_the_real_tokens_of_all_layers():
    layer, mask = build(num_experts=4, top_k=2), np.arange(7) < 5
    inputs = np.asarray(normal(0, 2, 7, WIDTH))

    @jax.jit
    def balance(layer):
        loads = [layer.with_load(x, mask=mask)[1] for x in inputs]
        return nn.MixtureOfExperts.balance_loss([None, *loads])

    scores = np.exp(inputs[:, :5].reshape(10, WIDTH) @ np.asarray(layer.gate.kernel[...]))
    picks = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=4) / 10
    assert_close(balance(layer), 4 * picks @ (scores / scores.sum(1, keepdims=True)).mean(0))
    assert_close(balance(jax.tree.map(np.zeros_like, layer)), 2)


@pytest.mark.parametrize("mode", ["auto", "shard_map"])  # The model's tests have Explicit axes.
def test_gradients_on_a_mesh(mode):
    operands = (normal(0, 2, 9, WIDTH),), (build(num_experts=4, top_k=2),)
    assert_same_gradients_on_a_mesh(mode, lambda x, layer: layer(x), *operands)


def test_each_fresh_expert_is_scaled_as_one_matrix():
    layer = jax.jit(lambda: nn.MixtureOfExperts(8, 8, num_experts=64, top_k=1, rngs=nnx.Rngs(0)))()
    for weight in jax.tree.leaves(layer.experts):
        assert np.std(np.asarray(weight)) == pytest.approx(8**-0.5, rel=0.05)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="top_k is 5; it needs to be from 1 to num_experts, 4"):
        build(num_experts=4, top_k=5)
    layer = build(num_experts=4, top_k=2)
    with pytest.raises(ValueError, match=r"x has shape \[3, 5\]"):
        layer(np.zeros((3, 5), np.float32))
    with pytest.raises(ValueError, match=r"mask has shape \[4\]"):
        layer.with_load(np.zeros((3, WIDTH), np.float32), mask=np.ones(4, bool))
