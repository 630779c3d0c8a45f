"""A delta-net layer's two gates, from its raw projections."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, sum_to_shape


def delta_gates(
    a_raw: Float[Array, "*batch H"], beta_raw: Float[Array, "*batch H"], log_a: Float[Array, " H"]
) -> tuple[Float[Array, "*batch H"], Float[Array, "*batch H"]]:
    """`(log_decay, beta) = (-exp(log_a) * softplus(a_raw), sigmoid(beta_raw))`, in float32.

    Add a layer's `dt_bias` to `a_raw` first. The backward saves a_raw and beta.
    """
    check = Checks("delta_gates")
    check.floats("a_raw", a_raw, "...batch H")
    check.floats("beta_raw", beta_raw, "...batch H")
    check.floats("log_a", log_a, "H")
    return _delta_gates(a_raw, beta_raw, log_a)


def _forward(
    a_raw: Array, beta_raw: Array, log_a: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    rate = jnp.exp(log_a.astype(jnp.float32))
    beta = jax.nn.sigmoid(beta_raw.astype(jnp.float32))
    return (-rate * jax.nn.softplus(a_raw.astype(jnp.float32)), beta), (a_raw, beta, rate)


def _backward(
    saved: tuple[Array, Array, Array], g: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    a_raw, beta, rate = saved
    a_raw = a_raw.astype(jnp.float32)
    dsoftplus = -rate * g[0]
    dlog_a = sum_to_shape(dsoftplus * jax.nn.softplus(a_raw), rate.shape)
    return dsoftplus * jax.nn.sigmoid(a_raw), g[1] * beta * (1 - beta), dlog_a


_delta_gates = define_op(_forward, _backward)
