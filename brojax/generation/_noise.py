"""Each row's noise on its own, so that a row draws the same in any slot and at any time."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def gumbel_row(key: PRNGKeyArray, size: int, step: Array, row: Array) -> Float[Array, " V"]:
    """One row of the noise that `jax.random.categorical` would make for all rows at this step.

    JAX hashes each entry's flat index.
    """
    words = jax.random.key_data(jax.random.fold_in(key, step))
    high, low = jnp.divmod(row.astype(jnp.uint32), np.uint32((2**32 - 1) // size))
    bits = _threefry(words, high, low * size + jnp.arange(size, dtype=jnp.uint32))
    uniform = (bits >> 9).astype(jnp.float32) / 2**23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))


def require_draws_by_row(key: PRNGKeyArray) -> None:
    if not _makes_rows_apart(key):
        raise ValueError(
            "generate: with fewer slots than rows, a row's draws need JAX's default generator: a "
            "threefry2x32 key, with jax_threefry_partitionable on; use that, or raise slots"
        )


@jax.jit
def _makes_rows_apart(key: PRNGKeyArray) -> Bool[Array, ""]:
    """Whether `gumbel_row` holds for this kind of key, under JAX's settings as they are now."""
    one = jnp.int32(1)
    whole = jax.random.gumbel(jax.random.fold_in(key, one), (2, 4), jnp.float32)
    return jnp.allclose(gumbel_row(key, 4, one, one), whole[1], atol=1e-4)


def _threefry(words: UInt32[Array, " 2"], high: Array, low: Array) -> UInt32[Array, " V"]:
    """Threefry-2x32 (Salmon et al., 2011). On a CPU, JAX's own is a loop that does not fuse."""
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    high, low = high + keys[0], low + keys[1]
    for n in range(5):
        for places in _ROTATIONS[n % 2]:
            high += low
            low = (low << places | low >> (32 - places)) ^ high
        high, low = high + keys[(n + 1) % 3], low + keys[(n + 2) % 3] + (n + 1)
    return high ^ low
