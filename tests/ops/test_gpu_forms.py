"""The forms that steer XLA on a GPU give what the plain ones do. A CPU can run both."""

import functools

import jax
import numpy as np
import pytest

from brojax import ops
from tests import cards
from tests.support import assert_close, normal

TOKEN, CACHE = normal(0, 1, 1, 2, 8), normal(1, 1, 8, 2, 8)


def append(k, v, length):
    return jax.jit(ops.kv_cache_append)(CACHE, CACHE, k, v, np.array([length]))


CASES = {
    "adjacent pairs": (functools.partial(ops.rope, offset=3, rotary_dim=4), CACHE),
    "halves": (functools.partial(ops.rope, offset=3, pairing="half"), CACHE),
    "one row": (ops.linear, normal(0, 1, 1, 8), normal(1, 8, 5), normal(2, 5)),
    "one slot": (functools.partial(append, length=7), TOKEN, -TOKEN),
    "a full cache": (functools.partial(append, length=8), TOKEN, -TOKEN),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_the_same(name):
    op, *operands = CASES[name]

    @jax.jit
    def both_ways(*operands):
        out, backward = jax.vjp(op, *operands)
        return out, backward(out)

    with cards.tracing_for():
        steered = both_ways(*operands)
    assert_close(steered, both_ways(*operands), 1e-6)
