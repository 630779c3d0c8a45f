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
from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._tiles import Ref, tiled
from brojax.pallas.delta_rule import _chunks as chunks
from brojax.pallas.delta_rule._chunks import CHUNK, along_columns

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


class _Pass(NamedTuple):
    """`state, tile = step(chunk, state)` for each chunk of the operands."""

    step: Callable[[Operands, jax.Array], tuple[jax.Array, jax.Array]]
    operands: Operands
    state: State
    reverse: bool = False

    @property
    def depth(self) -> int:
        """The multiplications for each value. Reading the state out takes two more products."""
        reads, dk = self.operands.q is not None, self.state.shape[3]
        return (2 + reads) * dk + (1 + reads) * CHUNK


def forward_pass(operands: Operands, state: State, *, scale: float) -> tuple[Values, State]:
    """The output and the last state."""

    def step(chunk: Operands, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        rounded = state.astype(chunk.k.dtype)
        state, target, _ = _advance(chunk, state, rounded)
        out = _matmul(rounded, chunk.q, transpose_b=True)
        out *= scale * along_columns(chunk.gates.from_start)
        return state, _matmul(target, chunk.readout, transpose_b=True, add_to=out)

    ((out, last_state, _),) = _run(_Pass(step, operands, state), name="delta_rule_forward")
    return out, last_state


def backward_passes(
    operands: Operands, state: State, dout: Values, dstate: State, *, scale: float
) -> list[tuple[Values, State, States]]:
    """The results of the replay and of the reverse pass. Neither needs the other's.

    The replay gives U, the last state, and the state that enters each chunk. The reverse pass gives
    the gradients of beta * R, of the initial state, and of the state that leaves each chunk.
    """

    def replay(chunk: Operands, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, _, written = _advance(chunk, state, state.astype(chunk.k.dtype))
        return state, written

    def retreat(chunk: Operands, dstate: jax.Array) -> tuple[jax.Array, jax.Array]:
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

    return _run(
        _Pass(replay, operands._replace(q=None, readout=None), state),
        _Pass(retreat, operands._replace(values=dout), dstate, reverse=True),
        name="delta_rule_backward",
        keep_states=True,
    )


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


def _run(*passes: _Pass, name: str, keep_states: bool = False) -> list[tuple[Values, State, Any]]:
    """Run passes of the same shapes side by side, each on blocks of its own.

    Each gives its tiles, transposed back and joined; its last state; and with `keep_states` the
    state that each step was given, rounded to the operands' dtype.
    """
    operands, (batch, heads, dv, dk) = passes[0].operands, passes[0].state.shape
    count, dtype, parts = operands.gates.shape[2], operands.k.dtype, dv // COLUMNS

    def body(inputs: Any, outputs: Any, scratch: Any) -> None:
        buffers, barriers = scratch
        ours, part = (op(index_along("part"), jnp.int32(parts)) for op in (lax.div, lax.rem))
        columns = pl.ds(part * COLUMNS, COLUMNS)
        for i, scan in enumerate(passes):
            in_refs = scan._replace(operands=inputs[i][0], state=inputs[i][1])
            pl.when(ours == i)(
                functools.partial(_scan, in_refs, outputs[i], buffers, barriers[i], columns)
            )

    keys, square = (tiled(SLOTS, CHUNK, width, dtype=dtype) for width in (dk, CHUNK))
    buffers = (
        Operands(keys, square, chunks.gate_memory(SLOTS), square, keys, square),
        tiled(CHUNK, COLUMNS, dtype=dtype),
        tiled(COLUMNS, COLUMNS, dtype=jnp.float32),
        tiled(COLUMNS, dk, dtype=dtype) if keep_states else None,
    )
    barriers = [
        plgpu.Barrier(num_arrivals=len(jax.tree.leaves(scan.operands)), num_barriers=SLOTS)
        for scan in passes
    ]
    results = (
        jax.ShapeDtypeStruct(operands.values.shape, dtype),
        jax.ShapeDtypeStruct((batch, heads, dv, dk), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, count, dv, dk), dtype) if keep_states else None,
    )
    return launch(
        body,
        [(scan.operands, scan.state) for scan in passes],
        [results] * len(passes),
        (buffers, barriers),
        name=name,
        grid={"batch": batch, "head": heads, "part": len(passes) * parts},
        cost=Cost(2 * operands.values.size * sum(scan.depth for scan in passes)),
    )


def _scan(scan: _Pass, outputs: Any, buffers: Any, ready: Ref, columns: Any) -> None:
    """One block's share of a pass, whose arrays are now refs."""
    tiles, last_state, states = outputs
    slots, tile_staging, last_staging, state_staging = buffers
    _, heads, count = scan.operands.gates.shape[:3]
    b, h = index_along("batch"), index_along("head")
    key_head = lax.div(h, jnp.int32(heads // scan.operands.k.shape[2]))

    def chunk_and_slot(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        return count - 1 - turn if scan.reverse else turn, lax.rem(turn, turn.dtype.type(SLOTS))

    def fill(turn: jax.Array) -> None:
        n, slot = chunk_and_slot(turn)
        keys, table = (b, chunks.tokens_of(n), key_head), (b, h, n)
        places = Operands(keys, (b, chunks.tokens_of(n), h, columns), table, table, keys, table)
        copies = [
            (array.at[place], buffer.at[slot])
            for array, place, buffer in zip(scan.operands, places, slots, strict=True)
            if array is not None
        ]
        _tiles.fetch(copies, ready.at[slot])

    def take_turn(turn: jax.Array, state: jax.Array) -> jax.Array:
        n, slot = chunk_and_slot(turn)
        # The stores alternate, so each wait leaves the other staging buffer's copy in flight.
        if states is not None:
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            state_staging[...] = state.astype(states.dtype)
            _tiles.send((state_staging, states.at[b, h, n, columns]))

        plgpu.barrier_wait(ready.at[slot])
        chunk = Operands(*(buffer.at[slot] for buffer in slots))
        state, tile = scan.step(chunk._replace(gates=chunks.gate_rows(chunk.gates)), state)

        plgpu.wait_smem_to_gmem(int(states is not None), wait_read_only=True)
        tile_staging.transpose((1, 0))[...] = tile.astype(tiles.dtype)
        # The fence in `send` also puts this turn's reads of the slot before its refill.
        _tiles.send((tile_staging, tiles.at[b, chunks.tokens_of(n), h, columns]))
        pl.when(turn + SLOTS < count)(lambda: fill(turn + SLOTS))
        return state

    pl.loop(0, min(SLOTS, count))(fill)
    state = lax.fori_loop(0, count, take_turn, _tiles.load(scan.state.at[b, h, columns]))
    for start in range(0, state.shape[1], COLUMNS):  # In parts, as shared memory is nearly full.
        destination = last_state.at[b, h, columns, start : start + COLUMNS]
        _tiles.store(state[:, start : start + COLUMNS], last_staging, destination)
