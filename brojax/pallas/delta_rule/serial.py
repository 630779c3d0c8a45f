"""The passes that carry a state from chunk to chunk. A block takes 64 value columns of one head.

They work on the transposes of the usual formulas. Only a wgmma's left operand can come from
registers, and Sᵀ, Rᵀ and Uᵀ always stand on the left. So the chain from one state to the next never
leaves the registers, and every right operand was copied in chunks ahead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._tiles import Ref, tiled
from brojax.pallas.delta_rule import chunks
from brojax.pallas.delta_rule.chunks import CHUNK, along_columns

COLUMNS = 64
SLOTS = 3  # The chunk in use, and two in flight.

Values = Float[Array, "B T H dv"]
State = Float[Array, "B H dv dk"]
States = Float[Array, "B H N dv dk"]

_matmul = functools.partial(_tiles.matmul, only_copied=True)


class Operands(NamedTuple):
    """What a pass reads: whole arrays, or inside the kernel one chunk of each."""

    k: Any
    values: Any  # v, or in the reverse pass the output's gradient.
    gates: Any
    inverse: Any
    q: Any = None
    readout: Any = None


def forward_pass(operands: Operands, state: State, *, scale: float) -> tuple[Values, State]:
    """The output and the last state."""

    def step(chunk: Operands, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        rounded = state.astype(chunk.k.dtype)
        state, target, _ = _advance(chunk, state, rounded)
        out = _matmul(rounded, chunk.q, transpose_b=True)
        out *= scale * along_columns(chunk.gates.from_start)
        return state, _matmul(target, chunk.readout, transpose_b=True, add_to=out)

    return _scan(step, operands, state, name="delta_rule_forward")[:2]


def replay_pass(operands: Operands, state: State) -> tuple[Values, States]:
    """U, and the state that enters each chunk."""

    def step(chunk: Operands, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, _, written = _advance(chunk, state, state.astype(chunk.k.dtype))
        return state, written

    operands = operands._replace(q=None, readout=None)
    written, _, states = _scan(step, operands, state, name="delta_rule_replay", keep_states=True)
    return written, states


def reverse_pass(
    operands: Operands, dstate: State, *, scale: float
) -> tuple[Values, State, States]:
    """The gradients of beta * R, of the initial state, and of the state that leaves each chunk."""

    def step(chunk: Operands, dstate: jax.Array) -> tuple[jax.Array, jax.Array]:
        gates, dtype = chunk.gates, chunk.k.dtype
        dlasting = _matmul(dstate.astype(dtype), chunk.k, transpose_b=True)
        dtarget = _matmul((dlasting * along_columns(gates.to_end)).astype(dtype), chunk.inverse)
        dout = _load_transposed(chunk.values)
        dtarget = _matmul(dout, chunk.readout, add_to=dtarget)

        from_start = along_columns(gates.from_start)
        dread = scale * from_start * dout.astype(jnp.float32)
        dstate = _matmul(dread.astype(dtype), chunk.q, add_to=chunks.across(gates) * dstate)
        drecall = -from_start * along_columns(gates.beta) * dtarget
        return _matmul(drecall.astype(dtype), chunk.k, add_to=dstate), dtarget

    return _scan(step, operands, dstate, name="delta_rule_reverse", keep_states=True, reverse=True)


def _advance(chunk: Operands, state: jax.Array, rounded: jax.Array) -> tuple[jax.Array, ...]:
    """The next Sᵀ, (beta * R)ᵀ and Uᵀ."""
    gates, dtype = chunk.gates, chunk.k.dtype
    recalled = _matmul(rounded, chunk.k, transpose_b=True) * along_columns(gates.from_start)
    missed = _load_transposed(chunk.values).astype(jnp.float32) - recalled
    target = (missed * along_columns(gates.beta)).astype(dtype)
    written = _matmul(target, chunk.inverse, transpose_b=True)
    lasting = written * along_columns(gates.to_end)
    state = _matmul(lasting.astype(dtype), chunk.k, add_to=chunks.across(gates) * state)
    return state, target, written


def _load_transposed(ref: Ref) -> jax.Array:
    return plgpu.load(ref.transpose((1, 0)), layout=_tiles.TILE)


def _scan(
    step: Callable[[Operands, jax.Array], tuple[jax.Array, jax.Array]],
    operands: Operands,
    state: State,
    *,
    name: str,
    keep_states: bool = False,
    reverse: bool = False,
) -> tuple[Values, State, Any]:
    """Run `state, tile = step(chunk, state)` over the chunks.

    Returns the tiles, transposed back and joined; the last state; and with `keep_states` the state
    that each step was given, rounded to the operands' dtype.
    """
    batch, heads, dv, dk = state.shape
    count, dtype = operands.gates.shape[2], operands.k.dtype
    group = heads // operands.k.shape[2]

    def body(inputs: Any, outputs: Any, scratch: Any) -> None:
        (arrays, first_state), (tiles, last_state, states) = inputs, outputs
        slots, ready, tile_staging, state_staging, last_staging = scratch
        b, h = index_along("batch"), index_along("head")
        columns = pl.ds(index_along("columns") * COLUMNS, COLUMNS)

        def chunk_at(turn: jax.Array) -> jax.Array:
            return count - 1 - turn if reverse else turn

        def fetch(turn: jax.Array) -> None:
            n, slot = chunk_at(turn), lax.rem(turn, turn.dtype.type(SLOTS))
            keys = b, chunks.tokens_of(n), lax.div(h, jnp.int32(group))
            values, table = (b, chunks.tokens_of(n), h, columns), (b, h, n)
            places = Operands(keys, values, table, table, keys, table)
            copies = [
                (array.at[place], buffer.at[slot])
                for array, place, buffer in zip(arrays, places, slots, strict=True)
                if array is not None
            ]
            chunks.fetch(copies, ready.at[slot])

        def take_turn(turn: jax.Array, state: jax.Array) -> jax.Array:
            n, slot = chunk_at(turn), lax.rem(turn, turn.dtype.type(SLOTS))
            # The stores alternate, so each wait leaves the other staging buffer's copy in flight.
            if keep_states:
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                state_staging[...] = state.astype(dtype)
                chunks.send((state_staging, states.at[b, h, n, columns]))

            plgpu.barrier_wait(ready.at[slot])
            chunk = Operands(*(None if buffer is None else buffer.at[slot] for buffer in slots))
            state, tile = step(chunk._replace(gates=chunks.gate_rows(chunk.gates)), state)

            plgpu.wait_smem_to_gmem(int(keep_states), wait_read_only=True)
            tile_staging.transpose((1, 0))[...] = tile.astype(dtype)
            # The fence in `send` also puts this turn's reads of the slot before its refill.
            chunks.send((tile_staging, tiles.at[b, chunks.tokens_of(n), h, columns]))
            pl.when(turn + SLOTS < count)(lambda: fetch(turn + SLOTS))
            return state

        pl.loop(0, min(SLOTS, count))(fetch)
        state = lax.fori_loop(0, count, take_turn, chunks.load_state(first_state.at[b, h, columns]))
        for start in range(0, dk, COLUMNS):  # In parts, as shared memory is nearly full.
            destination = last_state.at[b, h, columns, start : start + COLUMNS]
            _tiles.store(state[:, start : start + COLUMNS], last_staging, destination)

    keys, square = (tiled(SLOTS, CHUNK, width, dtype=dtype) for width in (dk, CHUNK))
    slots = Operands(keys, square, chunks.gate_memory(SLOTS), square)
    if operands.q is not None:
        slots = slots._replace(q=keys, readout=square)
    scratch = (
        slots,
        plgpu.Barrier(num_arrivals=len(jax.tree.leaves(operands)), num_barriers=SLOTS),
        tiled(CHUNK, COLUMNS, dtype=dtype),
        tiled(COLUMNS, dk, dtype=dtype) if keep_states else None,
        tiled(COLUMNS, COLUMNS, dtype=jnp.float32),
    )
    outputs = (
        jax.ShapeDtypeStruct(operands.values.shape, dtype),
        jax.ShapeDtypeStruct(state.shape, jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, count, dv, dk), dtype) if keep_states else None,
    )
    grid = {"batch": batch, "head": heads, "columns": dv // COLUMNS}
    return launch(body, (operands, state), outputs, scratch, name=name, grid=grid)
