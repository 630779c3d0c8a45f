"""The grouped matmul on XLA. Its kernels are tested in `tests/pallas/test_products.py`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests import cards
from tests.ops.references import grouped_matmul_with_gradients
from tests.support import MESH_MODES, assert_close, assert_same_gradients_on_a_mesh, normal


@jax.jit
def with_gradients(x, w, sizes, g):
    out, backward = jax.vjp(lambda x, w: ops.grouped_matmul(x, w, sizes), x, w)
    return out, backward(g)


@pytest.mark.parametrize("target", [contextlib.nullcontext, cards.tracing_for], ids=["cpu", "card"])
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(700, [0, 600, 1, 0, 90]), (2, [0, 0, 1, 0, 1, 0]), (5, [5]), (4, [0, 0])],
    ids=["uneven", "few rows", "one group", "all empty"],
)
def test_the_result_and_gradients_are_those_of_a_loop_over_the_groups(target, rows, sizes):
    x, w, g = normal(0, rows, 6), normal(1, len(sizes), 6, 5), normal(2, rows, 5)
    with target():
        actual = with_gradients(x, w, np.array(sizes), g)
    assert_close(actual, grouped_matmul_with_gradients(x, w, sizes, g), 1e-5)


def test_rows_and_groups_that_are_left_out_may_hold_anything():
    x, w, g = np.array(normal(0, 6, 4)), np.array(normal(1, 3, 4, 2)), np.array(normal(2, 6, 2))
    expected = grouped_matmul_with_gradients(x, w, [2, 3, 0], g)
    x[5] = w[2] = g[5] = np.nan
    assert_close(with_gradients(x, w, np.array([2, 3, 0]), g), expected, 1e-5)


def test_no_rows_give_no_rows():
    out = ops.grouped_matmul(jnp.ones((0, 3)), jnp.ones((2, 3, 4)), jnp.zeros(2, int))
    assert out.shape == (0, 4)


@pytest.mark.parametrize("mode", [mode for mode in MESH_MODES if mode != "shard_map"])
def test_gradients_on_a_mesh(mode):
    def op(x, w):
        return ops.grouped_matmul(x, w, np.array([3, 0, 4]))

    assert_same_gradients_on_a_mesh(mode, op, (normal(0, 8, 4),), (normal(1, 3, 4, 2),))


@pytest.mark.parametrize("sizes", [[3, 2], [-1, 2], np.uint32([2, 2**32 - 1])])
def test_sizes_that_do_not_fit_are_refused(sizes):
    with pytest.raises(ValueError, match=r"group_sizes .* add up to at most the 4 rows of x"):
        ops.grouped_matmul(np.ones((4, 3)), np.ones((2, 3, 5)), np.array(sizes))
    traced = jax.jit(ops.grouped_matmul)(np.ones((4, 3)), np.ones((2, 3, 5)), np.array(sizes))
    assert np.isnan(traced).all()
