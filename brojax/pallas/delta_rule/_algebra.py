"""One chunk's step of each serial pass, for 64 value columns.

They work on the transposes of the usual formulas. Only a product's left operand can come from
registers, and Sᵀ, Rᵀ and Uᵀ always stand on the left. So the chain from one state to the next never
leaves the registers. Other products, and the stores, run while one on that chain is in flight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from brojax.pallas import _tiles
from brojax.pallas._layouts import Ref
from brojax.pallas._registers import read
from brojax.pallas._tiles import Pending, finish
from brojax.pallas.delta_rule._chunks import across, along_columns

COLUMNS = 64

_start = functools.partial(_tiles.start, only_copied=True)


class Turn(NamedTuple):
    """What a step tells its pass."""

    emit: Callable[[jax.Array], None]  # Hands over the step's result.
    only_keys_left: Callable[[], None]  # No product that starts later reads another operand.


class Operands(NamedTuple):
    """What a pass reads: whole arrays, or inside the kernel one chunk of each."""

    k: Any
    values: Any  # v, or in the reverse pass the output's gradient. None stands for zeros.
    gates: Any
    inverse: Any
    q: Any = None
    readout: Any = None


def advance(chunk: Operands, state: jax.Array, turn: Turn, *, scale: float) -> jax.Array:
    """Emit the output, and return the next Sᵀ."""
    rounded = state.astype(chunk.k.dtype)
    target, written = start_written(chunk, rounded)
    out = _start(rounded, chunk.q, transpose_b=True)
    lasting = _lasting(chunk, finish(written, leaving=1))
    from_state = finish(out) * (scale * along_columns(chunk.gates.from_start))
    out = _start(target, chunk.readout, transpose_b=True, add_to=from_state)
    turn.only_keys_left()
    following = _start(lasting, chunk.k, add_to=across(chunk.gates) * state)
    turn.emit(finish(out, leaving=1))
    return finish(following)


def replay(chunk: Operands, state: jax.Array, turn: Turn) -> jax.Array:
    """Emit the Sᵀ that enters the chunk, and return the next."""
    rounded = state.astype(chunk.k.dtype)
    _, written = start_written(chunk, rounded)
    turn.only_keys_left()
    turn.emit(rounded)
    state *= across(chunk.gates)
    return finish(_start(_lasting(chunk, finish(written)), chunk.k, add_to=state))


def retreat(chunk: Operands, dnext: jax.Array, turn: Turn, *, scale: float) -> jax.Array:
    """Emit the gradient of the Sᵀ that leaves the chunk, and return that of the one that enters."""
    gates, dtype = chunk.gates, chunk.k.dtype
    rounded = dnext.astype(dtype)
    dtarget = start_dtarget(chunk, rounded)
    turn.emit(rounded)
    from_start = along_columns(gates.from_start)
    dread = scale * from_start * _load_transposed(chunk.values)
    dstate = _start(dread.astype(dtype), chunk.q, add_to=across(gates) * dnext)
    turn.only_keys_left()
    drecall = -from_start * along_columns(gates.beta) * finish(dtarget, leaving=1)
    return finish(_start(drecall.astype(dtype), chunk.k, add_to=finish(dstate)))


def start_written(chunk: Operands, state: jax.Array | Ref) -> tuple[jax.Array, Pending]:
    """(beta * R)ᵀ and Uᵀ. Only Uᵀ is left in flight."""
    recalled = _start(state, chunk.k, transpose_b=True)
    values = 0.0 if chunk.values is None else _load_transposed(chunk.values)
    missed = values - finish(recalled) * along_columns(chunk.gates.from_start)
    target = (missed * along_columns(chunk.gates.beta)).astype(chunk.k.dtype)
    return target, _start(target, chunk.inverse, transpose_b=True)


def start_dtarget(chunk: Operands, dnext: jax.Array | Ref) -> Pending:
    """The gradient of (beta * R)ᵀ. Nothing else is left in flight."""
    dlasting = _start(dnext, chunk.k, transpose_b=True)
    through_out = _start(chunk.values, chunk.readout, transpose_a=True)
    dwritten = _lasting(chunk, finish(dlasting, leaving=1))
    return _start(dwritten, chunk.inverse, add_to=finish(through_out))


def _lasting(chunk: Operands, tile: jax.Array) -> jax.Array:
    """What is left of each token's column at the end of the chunk."""
    return (tile * along_columns(chunk.gates.to_end)).astype(chunk.k.dtype)


def _load_transposed(ref: Ref) -> jax.Array:
    return read(ref, transposed=True).astype(jnp.float32)
