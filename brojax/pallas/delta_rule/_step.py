"""The recurrence token by token, for decoding: the state is read once and written once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas._launch import Cost, index_along, launch_updating
from brojax.pallas._layouts import PER_COLUMN, PER_ROW, Ref, tiled
from brojax.pallas._tiles import load, per_column, per_row, store

COLUMNS = 32  # 128 bytes of each row of the state, and 128 blocks for 32 heads of 128.


def recur(
    q: Float[Array, "B T Hk dk"],
    k: Float[Array, "B T Hk dk"],
    v: Float[Array, "B T H dv"],
    log_decay: Float[Array, "B T H"],
    beta: Float[Array, "B T H"],
    state: Float[Array, "B H dk dv"],
    *,
    scale: float,
) -> tuple[Float[Array, "B T H dv"], Float[Array, "B H dk dv"]]:
    """The output and the last state. Both states are the usual way round, and float32."""
    batch, heads, dk, dv = state.shape
    length, group = v.shape[1], heads // k.shape[2]

    def body(old: Ref, new: Ref, inputs: Any, out: Ref, scratch: Any) -> None:
        (q, k, v, log_decay, beta), (out_staging, state_staging) = inputs, scratch
        b, h = index_along("batch"), index_along("head")
        columns = pl.ds(index_along("columns") * COLUMNS, COLUMNS)

        def step(t: jax.Array, state: jax.Array) -> jax.Array:
            query, key = (load(x.at[b, t, lax.div(h, jnp.int32(group))], PER_ROW) for x in (q, k))
            value = load(v.at[b, t, h, columns], PER_COLUMN)
            read, state = advance_token(query, key, value, log_decay[b, t, h], beta[b, t, h], state)
            store(scale * read, out_staging, out.at[b, t, h, columns])
            return state

        last = lax.fori_loop(0, length, step, load(old.at[b, h, :, columns]))
        store(last, state_staging, new.at[b, h, :, columns])

    out, state = launch_updating(
        body,
        state,
        (q, k, v, log_decay, beta),
        jax.ShapeDtypeStruct(v.shape, jnp.float32),
        (plgpu.SMEM((COLUMNS,), jnp.float32), tiled(dk, COLUMNS, dtype=jnp.float32)),
        name="delta_rule_step",
        grid={"batch": batch, "head": heads, "columns": dv // COLUMNS},
        cost=Cost(7 * length * state.size),
    )
    return out.astype(v.dtype), state


def advance_token(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """The unscaled output and the next state. Queries and keys are `PER_ROW` vectors."""
    query, key = (per_row(x.astype(jnp.float32), state.shape) for x in (query, key))
    state *= jnp.exp(log_decay)
    written = beta * (value.astype(jnp.float32) - (key * state).sum(0))
    state += key * per_column(written, state.shape)
    return (query * state).sum(0), state
