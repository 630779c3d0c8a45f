"""optax's optimisers in `train`, against a plain loop, and those that the command builds."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import brojax
from brojax.training._recipe import Recipe
from brojax.training._variables import named_variables
from tests.support import assert_close
from tests.tiny import QWEN3_MOE, tiny_model

RNG = np.random.default_rng(0)
START = {"bias": RNG.normal(size=2).astype("f"), "kernel": RNG.normal(size=(3, 2)).astype("f")}
ROWS = RNG.normal(size=(4, 3)).astype("f")


def errors(weights, rows):
    return ((rows @ weights["kernel"] + weights["bias"] - rows[:, :2] ** 2) ** 2).sum(1)


def mean_error(weights):
    return errors(weights, ROWS).mean()


def kernels(weights):
    return {name: name.endswith("kernel") for name in weights}


PLATEAU = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.9)
# Each with the arguments that its update takes.
OPTIMISERS = {
    "lbfgs": (optax.lbfgs(memory_size=2), ["value", "grad", "value_fn"]),
    "polyak": (optax.polyak_sgd(), ["value"]),
    "plateau": (optax.chain(optax.adamw(0.1, weight_decay=1, mask=kernels), PLATEAU), ["value"]),
    "muon": (optax.contrib.muon(0.1), []),
    "sam": (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=True), ["grad_fn"]),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_takes_the_steps_of_a_plain_loop(name):
    optimiser, wanted = OPTIMISERS[name]

    @jax.jit
    def step(weights, state):
        value, grad = jax.value_and_grad(mean_error)(weights)
        extra = {"value": value, "grad": grad, "value_fn": mean_error}
        extra["grad_fn"] = lambda weights, _: jax.grad(mean_error)(weights)
        updates, state = optimiser.update(grad, state, weights, **{x: extra[x] for x in wanted})
        return optax.apply_updates(weights, updates), state

    expected = START, jax.tree.map(np.asarray, jax.jit(optimiser.init)(START))
    for _ in range(3):
        expected = step(*jax.tree.map(np.asarray, expected))

    def loss(model, rows):
        return errors({name: model[name][...] for name in START}, rows).sum(), len(rows)

    model = nnx.Dict({name: nnx.Param(weight) for name, weight in START.items()})
    options = {"steps": 3, "accumulate": 2, "loss_fn": loss, "progress": False}
    brojax.train(model, [ROWS[:1], ROWS[1:]], optimizer=optimiser, **options)
    assert_close({name: model[name][...] for name in START}, expected[0], 1e-4)


def test_an_optimisers_own_error_is_raised():
    def update(gradients, state, weights, *, curvature):
        raise AssertionError

    model, optimiser = nnx.Dict(w=nnx.Param(jnp.ones(2))), optax.sgd(1.0)._replace(update=update)
    with pytest.raises(TypeError, match="'curvature'"):
        brojax.train(model, [ROWS], optimizer=optimiser, steps=1, loss_fn=lambda m, _: m.w[0])


def test_the_commands_muon_takes_hidden_matrices_and_each_expert_alone():
    model = tiny_model(QWEN3_MOE, num_hidden_layers=1, tie_word_embeddings=False)
    recipe = types.SimpleNamespace(optimizer="muon", peak_rate=1.0, warmup=0)
    optimiser = Recipe.build_optimizer(recipe, 10, model)
    weights = {name: weight[...] for name, _, weight in named_variables(model)}
    momenta = jax.eval_shape(optimiser.init, weights).inner_state.inner_states["muon"]
    taken = {n for n, x in optax.tree.get(momenta, "mu").items() if hasattr(x, "shape")}
    assert taken == {name for name in weights if "_proj" in name}

    experts, norm = "model.layers.0.mlp.experts.down_proj", "model.norm.scale"
    zeros = {name: np.zeros(weights[name].shape, "f") for name in (experts, norm)}
    gradients = {name: RNG.normal(size=x.shape).astype("f") for name, x in zeros.items()}
    gradients[experts][0] *= 100
    updates, _ = jax.jit(lambda g: optimiser.update(g, optimiser.init(zeros), zeros))(gradients)
    # Five iterations bring singular values near 1, and Adam's length is 0.2 √(the longer side).
    singular = np.linalg.svd(updates[experts], compute_uv=False) / (0.2 * np.sqrt(32))
    assert 0.6 < singular.min() < singular.max() < 1.3
