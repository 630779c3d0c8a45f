import jax
import jax.numpy as jnp
import pytest

from brojax.ops._self_check import TRIALS, results


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)
def test_each_trial_is_a_valid_call(trial):
    """On a card, a trial that raised would pass for a bad kernel, and turn all of them off."""
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in trial.shapes]
    out = jax.eval_shape(lambda *xs: trial.op(*xs, implementation="xla"), *operands)
    assert jax.tree.leaves(out)[0].shape in trial.shapes


@pytest.mark.kernel
@pytest.mark.parametrize(
    "trial", [t for t in TRIALS if "bias" in t.name or "windowed" in t.name], ids=lambda t: t.name
)
def test_the_kernels_gradients_have_the_types_of_xlas(trial):
    """Both paths are branches of one program, so a 16-bit bias needs a 16-bit gradient."""
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in trial.shapes]
    traced = jax.eval_shape(lambda xs: results(trial, "pallas", xs), operands)
    assert [(x.shape, x.dtype) for x in traced[1:]] == [(x.shape, x.dtype) for x in operands]
