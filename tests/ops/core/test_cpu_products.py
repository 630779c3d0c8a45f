"""The forms that `linear` takes on a CPU, at sizes that the other tests do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from brojax.ops._dense import project_transposed
from tests import cards
from tests.support import assert_close, normal


def exact(*arrays):
    return [np.asarray(x, np.float64) for x in arrays]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_token(dtype):
    x, w, b = normal(0, 1, 1, 264), normal(1, 264, 250, dtype=dtype), normal(2, 250)
    both = jax.jit(lambda x, w, table: (ops.linear(x, w, b), project_transposed(x, table)))
    x64, w64, b64 = exact(x, w, b)
    assert_close(both(x, w, w.T), (x64 @ w64 + b64, x64 @ w64))


def test_many_rows_in_unequal_blocks():
    x, w = normal(0, 5, 205, 512), normal(1, 512, 1024)
    with cards.on_one_cpu():
        assert str(jax.make_jaxpr(ops.linear)(x, w)).count("dot_general") == 2
        assert_close(jax.jit(ops.linear)(x, w), np.matmul(*exact(x, w)))


def test_many_single_tokens_under_vmap_are_one_product():
    x, w = normal(0, 64, 1, 1, 264), normal(1, 264, 250)
    program = jax.jit(jax.vmap(ops.linear, (0, None))).lower(x, w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes
    assert_close(program(x, w), np.matmul(*exact(x, w)))


def test_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 512"), jnp.float32)
    with cards.on_one_cpu():
        assert jax.eval_shape(ops.linear, x, normal(1, 512, 1024)).shape == (x.shape[0], 1024)
