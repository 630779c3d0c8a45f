import numpy as np
import pytest
from flax import nnx

from brojax import models
from tests.support import assert_close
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


class Noisy(nnx.Module):
    def __init__(self):
        self.sizes = [2, 3]  # A setting that has no hash.

    def __call__(self, x, rngs):
        return x["stream"] + rngs.normal((self.sizes[0],))


def test_a_variable_among_the_arguments_is_updated_too():
    ours, direct, x = nnx.Rngs(0), nnx.Rngs(0), {"stream": np.zeros(2)}
    for _ in range(2):
        assert_close(models.run_block(Noisy(), x, ours), Noisy()(x, direct))


def test_a_function_is_refused():
    with pytest.raises(TypeError, match="run_block needs a module or a method of one"):
        models.run_block(lambda x: x, np.ones(2))
