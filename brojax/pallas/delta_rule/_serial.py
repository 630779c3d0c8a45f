"""The passes that carry a state from chunk to chunk. A block takes 64 value columns of one head."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._cards import instructions, kernel_card
from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._layouts import Ref, tiled
from brojax.pallas._tile_table import tile_of
from brojax.pallas.delta_rule import _chunks as chunks
from brojax.pallas.delta_rule._algebra import COLUMNS, Operands, Turn, advance, replay, retreat
from brojax.pallas.delta_rule._chunks import CHUNK

Values = Float[Array, "B T H dv"]
State = Float[Array, "B H dv dk"]
States = Float[Array, "B H N dv dk"]


class _Pass(NamedTuple):
    """`state = step(chunk, state, turn)` for each chunk of the operands."""

    step: Callable[[Operands, jax.Array, Turn], jax.Array]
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

    def ring(slots: int, others: int) -> Operands:
        keys, square = (tiled(others, CHUNK, width, dtype=dtype) for width in (dk, CHUNK))
        kept_longest = tiled(slots, CHUNK, dk, dtype=dtype)
        return Operands(kept_longest, square, chunks.gate_memory(slots), square, keys, square)

    slots = tile_of("delta_rule_pass").slots
    staging = keep and tiled(COLUMNS, CHUNK if keep == "values" else dk, dtype=dtype)
    buffers = ring(slots, slots), staging, tiled(COLUMNS, COLUMNS, dtype=jnp.float32)
    if _tiles.slots_that_fit(ring(1, 1), buffers[1:], kernel_card().shared_memory) < 2:
        # Only the keys and gates have two slots. The rest arrive during a step's last product.
        slots, buffers = 2, (ring(2, 1), staging, tiled(COLUMNS, 16, dtype=jnp.float32))
    barriers = [_tiles.barrier(len(jax.tree.leaves(scan.operands)), slots) for scan in passes]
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
    (kept, last_state), (ring, staging, last_staging) = outputs, buffers
    (_, heads, count, *_), slots = scan.operands.gates.shape, ring.k.shape[0]
    b, h = index_along("batch"), index_along("head")
    key_head = lax.div(h, jnp.int32(heads // scan.operands.k.shape[2]))

    def chunk_at(turn: jax.Array) -> jax.Array:
        return count - 1 - turn if scan.reverse else turn

    def slot_at(turn: jax.Array, among: int = slots) -> jax.Array:
        return lax.rem(turn, turn.dtype.type(among))

    def tiles_at(turn: jax.Array, buffer: Ref) -> Ref:
        return buffer.at[slot_at(turn, buffer.shape[0])]

    def fill(turn: jax.Array, *depths: int) -> None:
        """The buffers that have so many slots."""
        n = chunk_at(turn)
        keys, table = (b, chunks.tokens_of(n), key_head), (b, h, n)
        places = Operands(keys, (b, chunks.tokens_of(n), h, columns), table, table, keys, table)
        copies = [
            (array.at[place], tiles_at(turn, buffer))
            for array, place, buffer in zip(scan.operands, places, ring, strict=True)
            if array is not None and buffer.shape[0] in depths
        ]
        if copies:
            _tiles.fetch(copies, ready, slot_at(turn), when=turn < count)

    def take_turn(turn: jax.Array, state: jax.Array) -> jax.Array:
        n, refill = chunk_at(turn), functools.partial(fill, turn + slots - 1, slots)

        def emit(tile: jax.Array) -> None:
            if keep == "values":
                tokens = kept.at[b, chunks.tokens_of(n), h, columns]
                _tiles.start_store(tile, staging, tokens, transposed=True)
            elif keep == "states":
                _tiles.start_store(tile, staging, kept.at[b, h, n, columns])
            else:
                _tiles.fence()
            if instructions().overlaps:  # That fence puts the last turn's reads before the refill.
                refill()

        _tiles.wait_for_loads(ready, slot_at(turn), leaving=slots - 2)
        if not instructions().overlaps:
            refill()
        pairs = zip(scan.operands, ring, strict=True)
        chunk = Operands(*(None if x is None else tiles_at(turn, buffer) for x, buffer in pairs))
        chunk = chunk._replace(gates=chunks.gate_rows(chunk.gates))
        return scan.step(chunk, state, Turn(emit, lambda: fill(turn + 1, 1)))

    pl.loop(0, slots - 1)(lambda turn: fill(turn, slots, 1))
    state = _tiles.fold(0, count, take_turn, _tiles.load(scan.state.at[b, h, columns]))
    width = last_staging.shape[1]
    for start in range(0, state.shape[1], width):  # In parts, as shared memory is nearly full.
        destination = last_state.at[b, h, columns, start : start + width]
        _tiles.store(state[:, start : start + width], last_staging, destination)
