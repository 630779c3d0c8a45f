import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.support import normal, saved_shapes


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 4e-3), (jnp.float16, 5e-4)]
)
def test_values_and_gradients_with_extreme_inputs(dtype, tolerance):
    raw = np.array([[[-6e4, -3, 0], [0.5, 100, 6e4]]]).astype(dtype)
    log_a, g = np.float32([-1, 0, 2.5]), np.random.default_rng(0).random((2, 1, 2, 3), np.float32)

    @jax.jit
    def run(*operands):
        gates, backward = jax.vjp(ops.delta_gates, *operands)
        return *gates, *backward(tuple(g))

    x, rate = raw.astype(np.float64), np.exp(log_a.astype(np.float64))
    log_decay, sigmoid = -rate * np.logaddexp(x, 0), (1 + np.tanh(x / 2)) / 2
    dlog_a = (g[0] * log_decay).sum((0, 1))
    expected = log_decay, sigmoid, -g[0] * rate * sigmoid, g[1] * sigmoid * (1 - sigmoid), dlog_a
    actual = run(raw, raw, log_a)
    assert [x.dtype for x in actual] == [jnp.float32, jnp.float32, dtype, dtype, jnp.float32]
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol=tolerance)


def test_the_backward_saves_two_activations():
    raw = normal(0, 5, 3)
    assert saved_shapes(ops.delta_gates, raw, raw, raw[0]) == [(3,), (5, 3), (5, 3)]


def test_a_wrong_operand_is_named():
    raw = np.zeros((5, 3))
    with pytest.raises(ValueError, match="delta_gates: beta_raw has shape"):
        ops.delta_gates(raw, raw[:1], raw[0])
    with pytest.raises(ValueError, match="delta_gates: log_a has shape"):
        ops.delta_gates(raw, raw, raw[0, :2])
    with pytest.raises(TypeError, match="delta_gates: a_raw is int32"):
        ops.delta_gates(raw.astype(int), raw, raw[0])
