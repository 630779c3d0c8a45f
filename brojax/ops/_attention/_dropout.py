"""Dropout on the attention weights, in memory that is linear in the tokens."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from brojax._attention_spec import Dropout
from brojax.ops._attention._tiles import Tile
from brojax.ops._checks import Checks


def check_dropout_rate(check: Checks, rate: float) -> None:
    holds = isinstance(rate, Real) and 0 <= float(rate) < 1
    check.require(holds, "dropout_rate", f"is {rate}", "to be a Python number in [0, 1)")


def checked_dropout(check: Checks, rate: float, key: PRNGKeyArray | None) -> dict[str, Any]:
    """The options for `draw`, by the names that the ops give them."""
    check_dropout_rate(check, rate)
    check.require(not rate or key is not None, "dropout_rate", f"is {rate}", "a dropout_key")
    if key is not None:
        is_one = isinstance(key, jax.Array | np.ndarray) and jax.random.key_data(key).ndim == 1
        check.require(is_one, "dropout_key", "is not one key", "to be like jax.random.key(0)")
    return {"dropout_rate": float(rate), "dropout_key": key if rate else None}


def draw(
    batch: int, heads: int, queries: int, keys: int, rate: float, key: PRNGKeyArray | None
) -> Dropout | None:
    if key is None:
        return None
    seeds = jax.random.bits(key, (batch, heads, queries + keys), jnp.uint32)
    return Dropout(rate, seeds[:, :, :queries, None], seeds[:, :, None, queries:])


def dropped(
    x: Float[Array, "B H T S"], dropout: Dropout | None, tile: Tile
) -> Float[Array, "B H T S"]:
    """A tile's weights or their gradients, with some zeroed and the others scaled up."""
    if dropout is None:
        return x
    bits = tile.read(dropout.query_seeds, "B H T S") + tile.read(dropout.key_seeds, "B H T S")
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):  # Wellons's "lowbias32" mixer.
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return jnp.where(bits >= np.uint32(dropout.rate * 2**32), x / (1 - dropout.rate), 0)
