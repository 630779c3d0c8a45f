"""The recurrence token by token, for decoding: the state is read once and written once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._tiles import PER_COLUMN, PER_ROW, load, per_column, per_row, store, tiled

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
    length, group, shape = v.shape[1], heads // k.shape[2], (dk, COLUMNS)

    def body(inputs: Any, outputs: Any, scratch: Any) -> None:
        q, k, v, log_decay, beta, first_state = inputs
        (out, last_state), (out_staging, state_staging) = outputs, scratch
        b, h = index_along("batch"), index_along("head")
        columns = pl.ds(index_along("columns") * COLUMNS, COLUMNS)

        def step(t: jax.Array, state: jax.Array) -> jax.Array:
            query, key = (
                per_row(
                    load(x.at[b, t, lax.div(h, jnp.int32(group))], PER_ROW).astype(jnp.float32),
                    shape,
                )
                for x in (q, k)
            )
            value = load(v.at[b, t, h, columns], PER_COLUMN).astype(jnp.float32)
            state *= jnp.exp(log_decay[b, t, h])
            written = beta[b, t, h] * (value - (key * state).sum(0))
            state += key * per_column(written, shape)
            store(scale * (query * state).sum(0), out_staging, out.at[b, t, h, columns])
            return state

        state = lax.fori_loop(0, length, step, load(first_state.at[b, h, :, columns]))
        store(state, state_staging, last_state.at[b, h, :, columns])

    out, last_state = launch(
        body,
        (q, k, v, log_decay, beta, state),
        tuple(jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (v, state)),
        (plgpu.SMEM((COLUMNS,), jnp.float32), tiled(*shape, dtype=jnp.float32)),
        name="delta_rule_step",
        grid={"batch": batch, "head": heads, "columns": dv // COLUMNS},
        cost=Cost(7 * length * state.size),
    )
    return out.astype(v.dtype), last_state
