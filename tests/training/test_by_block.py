"""The update, cut into a program for each block, against optax on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import brojax
from brojax.training._by_block import ByBlock
from tests.support import assert_close

SHAPES = {f"layers.{i}.{name}": s for i in range(4) for name, s in (("w", (3, 2)), ("b", (2,)))}
SHAPES["embedding"] = (5, 3)


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=s).astype("f4")) for name, s in SHAPES.items()}


def by_depth(weights):
    return {name: name.startswith("layers.3.") for name in weights}


# Each with the number of distinct programs that it takes.
OPTIMISERS = {
    "adamw": (brojax.optim.adamw(optax.linear_schedule(0.1, 0.2, 3), weight_decay=0.1), 2),
    "injected": (optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.2, 3)), 2),
    "by name": (optax.partition({True: optax.sgd(1.0), False: optax.sgd(0.5)}, by_depth), 3),
    "global norm": (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)), 1),
    "accumulating": (optax.MultiSteps(optax.adam(0.1), 2), None),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_the_result_is_that_of_one_program(name):
    optimiser, programs = OPTIMISERS[name]

    def updated(weights, state, gradients):
        changes, state = optimiser.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state

    cut, whole = ByBlock(updated, donated=(0, 1)), jax.jit(updated)
    actual, expected = ((drawn(0), jax.jit(optimiser.init)(drawn(0))) for _ in range(2))
    parts, _ = cut.plan(*actual, drawn(1))
    assert programs in (None, len({part.program for part in parts}))
    for seed in 1, 2, 3:
        spent = actual[0]
        actual, expected = cut(*actual, drawn(seed)), whole(*expected, drawn(seed))
        assert all(weight.is_deleted() for weight in spent.values())
    assert_close(actual, expected, 1e-6)
