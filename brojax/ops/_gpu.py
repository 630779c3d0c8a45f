"""Steers XLA round its weak spots on a GPU. On other devices nothing here changes a program."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax._target import target


def with_two_rows(product: Callable[[Array], Array], x: Float[Array, "*batch in"]) -> Array:
    """`product(x)`. For a single row, XLA would write out every term of the sums in float32."""
    if target().platform != "gpu" or math.prod(x.shape[:-1]) != 1:
        return product(x)
    y = product(jnp.broadcast_to(x.ravel(), (2, x.size)))
    return y[0].reshape(*x.shape[:-1], y.shape[1])
