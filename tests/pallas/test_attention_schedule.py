"""Which blocks the kernels visit and mask, against the dense mask."""

import jax
import numpy as np
import pytest

from brojax.pallas.attention._problem import prepare
from brojax.pallas.attention._schedule import Schedule, classify
from tests.ops.attention.cases import blocks
from tests.pallas.attention_cases import operands, visible

pytestmark = pytest.mark.kernel

LENGTH = 1024
TOKEN = np.arange(LENGTH)[None]
RNG = np.random.default_rng(0)
ENDS = np.array([0, 37, 37, 400, 900])
SEQUENCE = np.searchsorted(ENDS, TOKEN, "right").clip(max=4)

EXACT = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": 300},
    "left padding": {"causal": True, "key_mask": TOKEN >= 256},
    "a hole in the keys": {"key_mask": (TOKEN < 100) | (TOKEN > 700)},
    "segments": {"segment_ids": TOKEN // 300},
    "a segment that resumes": {"segment_ids": TOKEN // 256 % 2},
    "a mask of blocks": {"mask": blocks(1, 1, LENGTH, LENGTH)},
    "a mask of queries": {"mask": blocks(1, 1, LENGTH, 1)},
    "packed, then padding": {
        "bounds": (ENDS[SEQUENCE - 1], np.where(TOKEN < 900, ENDS[SEQUENCE] - 1, -1))
    },
}
IRREGULAR = {
    "bounds": {"bounds": tuple(np.sort(RNG.integers(0, LENGTH, (2, 32)), 0).repeat(32, 1))},
    "segments": {"segment_ids": RNG.integers(-2, 2, (1, 32)).repeat(32, 1)},
}


def scheduled_and_true(options):
    """Whether each 128 x 64 block is visited and whether it is masked, and the same in truth."""

    case = operands(1, LENGTH, LENGTH, 1, 1, 64, **options)[:5]
    plan = jax.jit(lambda *case: Schedule.along_last_axis(classify(prepare(*case), 128, 64)))
    order, count, masked = (np.asarray(x[0, 0]) for x in plan(*case))
    assert (np.sort(order) == np.arange(16)).all()
    turn = np.argsort(order)
    seen = visible(case[3], LENGTH).reshape(8, 128, 16, 64)
    some, every = seen.any((1, 3)), seen.all((1, 3))
    return (turn < count[:, None], turn < masked[:, None]), (some, some & ~every)


@pytest.mark.parametrize("name", EXACT)
def test_no_hidden_block_is_visited_and_no_visible_one_is_masked(name):
    np.testing.assert_array_equal(*scheduled_and_true(EXACT[name]))


@pytest.mark.parametrize("name", IRREGULAR)
def test_irregular_masks_err_on_the_safe_side(name):
    (visited, masked), (some, partly) = scheduled_and_true(IRREGULAR[name])
    assert (visited >= some).all()
    assert (masked >= (partly | visited & ~some)).all()
