"""The check of the annotations is on, and can fail."""

import numpy as np
import pytest
from jaxtyping import Array, Float

from brojax.ops._attention._xla import _stack_groups
from tests import shapes


def test_a_wrong_annotation_fails():
    @shapes.checked
    def transposed(x: Float[Array, "a b"]) -> tuple[Float[Array, "a b"], int]:
        return x.T, 0

    transposed(np.ones((2, 2)))
    with pytest.raises(AssertionError, match="transposed: return is no"):
        transposed(np.ones((2, 3)))


def test_the_ops_own_functions_are_checked():
    with pytest.raises(AssertionError, match="_stack_groups: x is no"):
        _stack_groups(np.ones((2, 4, 3)), 2)
