import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from brojax import optim
from tests.support import assert_close, normal

START, GRADS = np.asarray(normal(0, 5), np.float64), np.asarray(normal(1, 4, 5), np.float64)


def run(optimizer, params, grads):
    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    return jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), grads))()


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_with_a_schedule(momentum):
    expected, v = START, 0
    for n, grad in enumerate(GRADS):
        v = momentum * v + grad
        expected = expected - 0.1 / (1 + n) * v
    (params, _), _ = run(optim.sgd(lambda n: 0.1 / (1 + n), momentum), START, GRADS)
    assert_close(params, expected)


def adam_by_hand(decay):
    params, m, v = START, 0, 0
    for n, grad in enumerate(GRADS, 1):
        m, v = 0.8 * m + 0.2 * grad, 0.9 * v + 0.1 * grad**2
        step = m / (1 - 0.8**n) / (np.sqrt(v / (1 - 0.9**n)) + 0.01)
        params = params - 0.1 * (step + decay * params)
    return params


def test_adam():
    (params, _), _ = run(optim.adam(0.1, 0.8, 0.9, 0.01), START, GRADS)
    assert_close(params, adam_by_hand(0))


def test_adamw_decays_what_the_mask_picks():
    optimizer = optim.adamw(0.1, 0.8, 0.9, 0.01, weight_decay=0.5, mask=(True, False))
    (params, _), _ = run(optimizer, (START, START), (GRADS, GRADS))
    assert_close(params, (adam_by_hand(0.5), adam_by_hand(0)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("optimizer", [optim.sgd(0.1, 0.9), optim.adam(0.1), optim.adamw(0.1)])
def test_the_state_is_float32_for_16_bit_parameters(optimizer, dtype):
    tiny = (GRADS * 1e-4).astype(dtype)  # Their squares underflow in float16.
    (params, state), updates = run(optimizer, jnp.zeros(5, dtype), tiny)
    assert params.dtype == dtype
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"float32"}
    assert_close(updates, run(optimizer, jnp.zeros(5), tiny.astype(np.float32))[1])


def test_settings_can_be_injected():
    optimizer = optax.inject_hyperparams(optim.sgd)(learning_rate=0.1, momentum=0.0)
    (params, _), _ = run(optimizer, START, GRADS)
    assert_close(params, START - 0.1 * GRADS.sum(0))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("sgd", "learning_rate", -1),
        ("sgd", "momentum", -0.5),
        ("adam", "b1", 1),
        ("adam", "eps", float("nan")),
        ("adamw", "b2", 1.5),
        ("adamw", "weight_decay", -1),
    ],
)
def test_a_setting_out_of_range_is_refused(name, setting, value):
    with pytest.raises(ValueError, match=f"{name}: {setting} is {value}; it needs to be in"):
        getattr(optim, name)(**{"learning_rate": 0.1, setting: value})
