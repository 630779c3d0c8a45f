"""Matrix products and table look-ups."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, sum_to_shape


def linear(
    x: Float[Array, "*batch in"], w: Float[Array, "in out"], b: Float[Array, " out"] | None = None
) -> Float[Array, "*batch out"]:
    """`x @ w + b`, in the dtype of x. The backward saves x."""
    check = Checks("linear")
    check.floats("x", x, "... in")
    check.floats("w", w, "in out")
    check.floats("b", b, "out")
    return _linear(x, w, b)


def _linear_forward(x: Array, w: Array, b: Array | None) -> tuple[Array, tuple[Array, Array]]:
    y = jnp.matmul(x, w.astype(x.dtype), preferred_element_type=jnp.float32)
    return (y if b is None else y + b).astype(x.dtype), (x, w)


def _linear_backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array, Array]:
    x, w = saved
    batch = tuple(range(x.ndim - 1))
    dx = jnp.matmul(g, w.astype(g.dtype).T, preferred_element_type=jnp.float32)
    dw = lax.dot_general(x, g, ((batch, batch), ((), ())), preferred_element_type=jnp.float32)
    return dx, dw, sum_to_shape(g, w.shape[1:])


_linear = define_op(_linear_forward, _linear_backward)
