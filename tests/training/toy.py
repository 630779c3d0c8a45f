"""A small network with dropout and batch statistics, and data for it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import brojax


class Net(nnx.Module):
    def __init__(self, seed=0, width=8, dropout=0.25):
        rngs, rng = nnx.Rngs(seed), np.random.default_rng(seed)

        def init(key, shape, dtype):
            return jnp.asarray(rng.normal(0, 0.5, shape).astype(dtype))

        self.first = brojax.nn.Linear(4, width, kernel_init=init, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.last = nnx.Linear(width, 1, kernel_init=init, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.norm(self.first(x)))))[:, 0]

    def loss(self, x, y):
        return jnp.mean((self(x) - y) ** 2)


class Point(nnx.Module):
    def __init__(self):
        self.at = nnx.Param(jnp.asarray(np.zeros(2, np.float32)))


def slope(model, batch):
    """The gradient is the batch."""
    return (model.at[...] * batch).sum()


def batch(index):
    x = np.random.default_rng(index).standard_normal((8, 4), np.float32)
    return {"x": x, "y": x[:, 0] - x[:, 1]}


def warmed_adam():
    return optax.inject_hyperparams(brojax.optim.adam)(optax.linear_schedule(0.01, 0.05, 5))


def arrays(model):
    """Every variable by name, on the host."""
    return {
        ".".join(map(str, path)): np.array(
            jax.random.key_data(v[...]) if isinstance(v, nnx.RngKey) else v[...]
        )
        for path, v in nnx.to_flat_state(nnx.state(model))
    }


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].tobytes() == expected[name].tobytes(), name


def randomise_adapters(model):
    """A new adapter changes nothing, which would hide most faults."""
    rng = np.random.default_rng(0)
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.LoRAParam):
            variable.set_value(jnp.asarray(rng.normal(0, 0.2, variable.shape).astype("f4")))
    return model
