"""Random state inside blocks, as attention dropout has it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import brojax
from tests.support import assert_close
from tests.training.resuming import run
from tests.training.toy import arrays


class Block(nnx.Module):
    def __init__(self, rngs):
        self.scale, self.dropout = nnx.Param(jnp.ones(8)), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(jnp.tanh(x * self.scale[...]))


class Stack(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([Block(rngs), Block(rngs)])

    def loss(self, x):
        for layer in self.layers:
            x = brojax.models.run_block(layer, x)
        return (x**2).mean()


def test_a_model_from_eval_shape_trains_and_resumes_with_the_draws_of_a_plain_loop(tmp_path):
    def loaded():
        brojax.load_weights(model := nnx.eval_shape(Stack), tmp_path / "weights.safetensors")
        return model

    @nnx.jit
    def plain_step(model, first, second):
        def loss(model):
            one, other = (model.layers[1](model.layers[0](x)) for x in (first, second))
            return ((one**2).mean() + (other**2).mean()) / 2

        weights = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, weights, nnx.grad(loss)(model)))

    brojax.save_weights(Stack(), tmp_path / "weights.safetensors")
    rows, expected = np.random.default_rng(0).normal(size=(2, 2, 8)).astype("f"), loaded()
    for _ in range(2):
        plain_step(expected, *rows)

    options = {"optimizer": brojax.optim.sgd(0.1), "accumulate": 2, "remat": True, "resume": True}
    options |= {"data": [{"x": x} for x in rows], "mesh": jax.make_mesh((2,), ("fsdp",))}
    for steps in 1, 2:
        records = run(
            model := loaded(), tmp_path / "run", steps, eval_data=[{"x": rows[0]}], **options
        )
    assert_close(arrays(model), arrays(expected))
    assert model.layers[1].dropout.rngs.count[...] == 4

    x = rows[0]
    for layer in model.layers:
        x = x + np.tanh(x * np.asarray(layer.scale[...]))
    assert_close(records[-1]["eval_loss"], (x**2).mean())
