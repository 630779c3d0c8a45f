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
