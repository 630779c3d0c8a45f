import jax
import jax.numpy as jnp
import pytest

from brojax.ops._self_check import TRIALS


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)
def test_each_trial_is_a_valid_call(trial):
    """On a card, a trial that raised would pass for a bad kernel, and turn all of them off."""
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in trial.shapes]
    out = jax.eval_shape(lambda *xs: trial.op(*xs, implementation="xla"), *operands)
    assert jax.tree.leaves(out)[0].shape in trial.shapes
