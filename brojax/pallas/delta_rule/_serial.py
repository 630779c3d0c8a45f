"""The passes that carry a state from chunk to chunk. A block takes 64 value columns of one head."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._tile_table import tile_of
from brojax.pallas._tiles import Ref, tiled
from brojax.pallas.delta_rule import _chunks as chunks
from brojax.pallas.delta_rule._algebra import COLUMNS, Emit, Operands, advance, replay, retreat
from brojax.pallas.delta_rule._chunks import CHUNK

Values = Float[Array, "B T H dv"]
State = Float[Array, "B H dv dk"]
States = Float[Array, "B H N dv dk"]


class _Pass(NamedTuple):
    """`state = step(chunk, state, emit)` for each chunk of the operands."""

    step: Callable[[Operands, jax.Array, Emit], jax.Array]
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
    scan = _Pass(functools.partial(advance, scale=scale), operands, state)
    return _run([scan], "delta_rule_forward", keep="values")[0]


def backward_passes(
    operands: Operands, state: State, dout: Values, dstate: State, *, scale: float
) -> tuple[States, States, State]:
    """The state that enters each chunk, the gradient of the one that leaves it, and of `state`."""
    scans = [_replay(operands, state), _reverse(operands, dout, dstate, scale)]
    (states, _), (dnext, dfirst) = _run(scans, "delta_rule_backward", keep="states")
    return states, dnext, dfirst


def summarise(operands: Operands, dout: Values | None = None, *, scale: float) -> list[State]:
    """M and Z, such that a row takes a square Sᵀ to `Sᵀ M + Z`.

    Given `dout`, also dZ, such that the row takes the last Sᵀ's gradient G back to `G Mᵀ + dZ`.
    """
    batch, _, heads, size = operands.values.shape
    zeros = jnp.zeros((batch, heads, size, size), jnp.float32)
    identity = zeros + jnp.eye(size, dtype=jnp.float32)
    scans = [_replay(operands._replace(values=None), identity), _replay(operands, zeros)]
    if dout is not None:
        scans.append(_reverse(operands, dout, zeros, scale))
    return [last for _, last in _run(scans, "delta_rule_summary", keep=None)]


def _replay(operands: Operands, state: State) -> _Pass:
    return _Pass(replay, operands._replace(q=None, readout=None), state)


def _reverse(operands: Operands, dout: Values, dstate: State, scale: float) -> _Pass:
    step = functools.partial(retreat, scale=scale)
    return _Pass(step, operands._replace(values=dout), dstate, reverse=True)


def _run(
    passes: list[_Pass], name: str, *, keep: Literal["values", "states"] | None
) -> list[tuple[Any, State]]:
    """Run passes of the same shapes side by side, each on blocks of its own.

    Each gives what its steps emitted, if that is kept, and its last state.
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
                functools.partial(_scan, in_refs, outputs[i], buffers, barriers[i], columns, keep)
            )

    slots = tile_of("delta_rule_pass").slots
    keys, square = (tiled(slots, CHUNK, width, dtype=dtype) for width in (dk, CHUNK))
    buffers = (
        Operands(keys, square, chunks.gate_memory(slots), square, keys, square),
        keep and tiled(COLUMNS, CHUNK if keep == "values" else dk, dtype=dtype),
        tiled(COLUMNS, COLUMNS, dtype=jnp.float32),
    )
    barriers = [
        plgpu.Barrier(num_arrivals=len(jax.tree.leaves(scan.operands)), num_barriers=slots)
        for scan in passes
    ]
    shapes = {"values": (batch, count * CHUNK, heads, dv), "states": (batch, heads, count, dv, dk)}
    results = (
        keep and jax.ShapeDtypeStruct(shapes[keep], dtype),
        jax.ShapeDtypeStruct((batch, heads, dv, dk), jnp.float32),
    )
    return launch(
        body,
        [(scan.operands, scan.state) for scan in passes],
        [results] * len(passes),
        (buffers, barriers),
        name=name,
        grid={"batch": batch, "head": heads, "part": len(passes) * parts},
        cost=Cost(2 * batch * count * CHUNK * heads * dv * sum(scan.depth for scan in passes)),
    )


def _scan(
    scan: _Pass, outputs: Any, buffers: Any, ready: Ref, columns: Any, keep: str | None
) -> None:
    """One block's share of a pass, whose arrays are now refs."""
    (kept, last_state), (slots, staging, last_staging) = outputs, buffers
    (_, heads, count, *_), ahead = scan.operands.gates.shape, ready.shape[0] - 1
    b, h = index_along("batch"), index_along("head")
    key_head = lax.div(h, jnp.int32(heads // scan.operands.k.shape[2]))

    def chunk_and_slot(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        return count - 1 - turn if scan.reverse else turn, lax.rem(turn, turn.dtype.type(ahead + 1))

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

        def emit(tile: jax.Array) -> None:
            if keep == "values":
                tokens = kept.at[b, chunks.tokens_of(n), h, columns]
                _tiles.start_store(tile, staging, tokens, transposed=True)
            elif keep == "states":
                _tiles.start_store(tile, staging, kept.at[b, h, n, columns])
            else:
                plgpu.commit_smem()
            # That fence puts the last turn's reads of its slot before the refill.
            pl.when(turn + ahead < count)(lambda: fill(turn + ahead))

        plgpu.barrier_wait(ready.at[slot])
        pairs = zip(scan.operands, slots, strict=True)
        chunk = Operands(*(None if array is None else buffer.at[slot] for array, buffer in pairs))
        return scan.step(chunk._replace(gates=chunks.gate_rows(chunk.gates)), state, emit)

    pl.loop(0, min(ahead, count))(fill)
    state = lax.fori_loop(0, count, take_turn, _tiles.load(scan.state.at[b, h, columns]))
    for start in range(0, state.shape[1], COLUMNS):  # In parts, as shared memory is nearly full.
        destination = last_state.at[b, h, columns, start : start + COLUMNS]
        _tiles.store(state[:, start : start + COLUMNS], last_staging, destination)
