import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.support import (
    MESH_MODES,
    assert_close,
    assert_same_gradients_on_a_mesh,
    normal,
    saved_shapes,
)

X, W, B = normal(0, 4, 3, 6), normal(1, 6, 8), normal(2, 8)


@pytest.mark.parametrize("mode", MESH_MODES)
def test_parameter_gradients_sum_over_devices(mode):
    assert_same_gradients_on_a_mesh(mode, ops.linear, (X,), (W, B))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_explicit_axes_with_split_weights_and_no_mesh_set(jit):
    split = jax.NamedSharding(jax.make_mesh((2,), ("fsdp",)), jax.P("fsdp"))
    y, backward = jax.vjp(jit(ops.linear), *jax.device_put((X, W), split))
    dx, dw = backward(y)
    assert all(a.sharding.is_equivalent_to(split, a.ndim) for a in (y, dx, dw))
    assert_close(dw, np.einsum("btc,btd->cd", X, np.matmul(X, W)))


def test_each_gradient_has_its_operands_dtype():
    grads = jax.grad(lambda *a: ops.linear(*a).sum(), (0, 1))(X.astype(jnp.bfloat16), W)
    assert [g.dtype for g in grads] == [jnp.bfloat16, jnp.float32]


def test_only_what_the_forward_returns_is_saved():
    assert saved_shapes(ops.linear, X, W, B) == [X.shape, W.shape]
