"""What the kernels share: a chunk's place among the tokens, and its gates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas._layouts import PER_COLUMN, PER_ROW, Ref
from brojax.pallas._tiles import iota, load, per_column, per_row

CHUNK = 64  # The rows of one product.
PAIRS = (CHUNK, CHUNK)

GateTable = Float[Array, "B H N 5 C"]


class Gates(NamedTuple):
    """The rows of a `GateTable`, each a float32 number for every token."""

    beta: Any
    coarse: Any  # With `fine`, the log decay summed from the start of the chunk.
    fine: Any
    from_start: Any
    to_end: Any

    def table(self) -> GateTable:
        return jnp.stack(self, -2)


def gate_rows(table: Ref) -> Gates:
    return Gates(*(table.at[row] for row in range(len(Gates._fields))))


def gate_memory(*slots: int) -> Any:
    return plgpu.SMEM((*slots, len(Gates._fields), CHUNK), jnp.float32)


def down_rows(gate: Ref, width: int = CHUNK) -> jax.Array:
    """The tile whose row i holds token i's gate."""
    return per_row(load(gate, PER_ROW), (CHUNK, width))


def along_columns(gate: Ref) -> jax.Array:
    """The tile whose column j holds token j's gate."""
    return per_column(load(gate, PER_COLUMN), PAIRS)


def across(gates: Gates) -> jax.Array:
    """The share of the state that survives the whole chunk."""
    return gates.from_start[CHUNK - 1]


def between(gates: Gates) -> jax.Array:
    """The decay from token j to token i at [i, j], and zero above the diagonal."""
    coarse, fine = (down_rows(part) - along_columns(part) for part in (gates.coarse, gates.fine))
    return jnp.exp(jnp.where(iota(PAIRS, 0) >= iota(PAIRS, 1), coarse + fine, -jnp.inf))


def below_diagonal(tile: jax.Array) -> jax.Array:
    return jnp.where(iota(PAIRS, 0) > iota(PAIRS, 1), tile, 0.0)


def tokens_of(chunk: jax.Array) -> Any:
    return pl.ds(chunk * CHUNK, CHUNK)
