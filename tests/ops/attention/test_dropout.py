"""Dropout on the weights: one draw for the forward and the backward, and a fair one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.ops.attention import cases
from tests.ops.attention.cases import both_ways
from tests.support import assert_close

DROPOUT = {"dropout_rate": 0.3, "dropout_key": jax.random.key(0)}


def factors(batch, heads, queries, keys, **options):
    """`[B, H, T, S]`: what each weight is multiplied by, seen through even weights and one-hots."""
    q, k = (np.zeros((batch, n, heads, 1), np.float32) for n in (queries, keys))
    v = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (*k.shape[:3], keys))
    return np.asarray(ops.attention(q, k, v, **DROPOUT | options)).swapaxes(1, 2) * keys


def test_weights_are_dropped_at_the_rate_and_independently():
    drawn = factors(2, 2, 300, 270)
    np.testing.assert_allclose(drawn[drawn > 0], 1 / 0.7, rtol=1e-5)
    noise = ((drawn == 0) - 0.3) / np.sqrt(0.3 * 0.7)
    others = [np.roll(noise, 1, axis) for axis in range(4)]
    others += [others[2] * others[3] * np.roll(noise, (1, 1), (2, 3)), 1]
    others.append((factors(2, 2, 300, 270, dropout_key=jax.random.key(1)) == 0) - 0.3)
    assert all(abs((noise * other).mean()) < 4 / np.sqrt(noise.size) for other in others)


@pytest.mark.parametrize(
    ("case", "pairs"),
    [
        (cases.attention(2, 300, 270, (2, 1), 8, (300, 270), causal=True), (2, 2, 300, 270)),
        (cases.varlen([0, 5], [0, 7], 5, 7, size=8), (1, 2, 5, 7)),
        (cases.rel_pos(1, 2, 3, size=8), (1, 1, 6, 6)),
    ],
    ids=["attention", "varlen", "rel-pos"],
)
def test_the_backward_drops_what_the_forward_dropped(case, pairs):
    inputs = case.inputs()
    function = dataclasses.replace(case, options=case.options | DROPOUT).function()
    expected = case.reference(*inputs, **case.options, kept=factors(*pairs))
    assert_close(jax.jit(both_ways(function))(*inputs), expected)


def test_a_mesh_changes_no_draw():
    def run(x):
        return ops.attention(x, x, x, **DROPOUT)

    (x,) = cases.normals((2, 9, 2, 4))
    expected = run(x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])):
        assert_close(jax.jit(run)(jax.device_put(x, jax.P("data"))), expected)


@pytest.mark.kernel
def test_the_kernels_leave_dropout_to_xla():
    x = jnp.ones((1, 8, 1, 64), jnp.bfloat16)
    with pytest.raises(NotImplementedError, match="takes no dropout"):
        ops.attention(x, x, x, **DROPOUT, implementation="pallas")
