import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from brojax import _compat, models
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids
from tests.training.toy import Net, arrays, batch


def test_a_block_updates_its_statistics_and_its_random_state():
    direct, run, x = Net(), Net(), batch(0)["x"]
    for _ in range(2):
        assert_close(models.run_block(run, x), nnx.jit(Net.__call__)(direct, x))
    assert_close(arrays(run), arrays(direct))
    assert run.norm.mean[...].any()


def test_a_block_that_adds_a_variable_is_refused():
    class Sowing(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return x

    with pytest.raises(ValueError, match="Sowing adds a variable"):
        models.run_block(Sowing(), np.ones(2))


@pytest.mark.skipif(not _compat.COMPILED_ONCE, reason="this JAX inlines every call")
def test_a_cpu_compiles_as_many_products_for_a_deep_model_as_for_a_shallow_one():
    def products(depth):
        ids = jnp.asarray(token_ids(2, 8))
        gradient = jax.jit(jax.grad(lambda model: model.loss(ids, labels=ids)))
        return (
            gradient.lower(tiny_model(num_hidden_layers=depth)).compile().as_text().count(" dot(")
        )

    assert 0 < products(2) == products(5)
