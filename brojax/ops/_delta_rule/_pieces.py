"""Cuts long rows into pieces that run side by side, where heads are too few to fill the card.

The rule is linear in its state. So a first kernel finds the map that each piece applies to a state,
and those few maps, chained, give the state that enters each piece. The pieces are then batch rows.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.pallas import delta_rule as kernels
from brojax.pallas._cards import kernel_card
from brojax.pallas._padding import pad

_MOST_PIECES = 32
_LINK = 5  # An estimate of the time that chaining one map takes, in steps of a pass.
_WORTHWHILE = 0.8  # Of the time without pieces.

State = Float[Array, "B H dv dk"]
PieceStates = Float[Array, "pieces H dv dk"]


def count_pieces(k: Float[Array, "B T Hk dk"], v: Float[Array, "B T H dv"], *, passes: int) -> int:
    """How many take the least time, if a multiprocessor runs one block of a pass at once."""
    batch, length, heads, _ = v.shape
    key_parts, parts = (math.ceil(x.shape[3] / kernels.COLUMNS) for x in (k, v))

    def time(pieces: int, *launches: int) -> float:
        blocks = batch * heads * parts * pieces
        waves = sum(math.ceil(n * blocks / kernel_card().multiprocessors) for n in launches)
        return waves * math.ceil(length / kernels.CHUNK / pieces) + _LINK * passes * (pieces - 1)

    times = {n: time(n, passes + 1, passes) for n in range(2, _MOST_PIECES + 1)}
    times = {1: _WORTHWHILE * time(1, passes)} | (times if key_parts == parts else {})
    return min(times, key=times.__getitem__)


def cut(tokens: Float[Array, "B T ..."], pieces: int) -> Float[Array, "pieces piece ..."]:
    tokens = pad(tokens, {1: pieces * kernels.CHUNK})
    return tokens.reshape(len(tokens) * pieces, -1, *tokens.shape[2:])


def join(tokens: Float[Array, "pieces piece ..."], pieces: int) -> Float[Array, "B T ..."]:
    return tokens.reshape(len(tokens) // pieces, -1, *tokens.shape[2:])


def chain(
    state: State, maps: PieceStates, offsets: PieceStates, *, reverse: bool = False
) -> PieceStates:
    """The state that each piece is given, if it passes on `state @ map + offset`."""

    def link(state: Array, piece: tuple[Array, ...]) -> tuple[Array, Array]:
        return jnp.matmul(state, piece[0], precision="highest") + piece[1], state

    in_turn = (x.reshape(len(state), -1, *x.shape[1:]).swapaxes(0, 1) for x in (maps, offsets))
    _, given = lax.scan(link, state, tuple(in_turn), reverse=reverse, unroll=True)
    return given.swapaxes(0, 1).reshape(maps.shape)
