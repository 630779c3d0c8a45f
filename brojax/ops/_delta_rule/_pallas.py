"""The Pallas path: the kernels in order, on operands padded to their tiles."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax.ops._delta_rule import _stages as stages
from brojax.ops._delta_rule._pieces import chain, count_pieces, cut, join
from brojax.pallas import delta_rule as kernels
from brojax.pallas._padding import crop, pad

_WIDEST_HEAD = 128  # A wider state fits neither the registers nor shared memory.
_LONGEST_GRID_AXIS = 65535


def obstacle(q: Float[Array, "B T Hk dk"], v: Float[Array, "B T H dv"]) -> str | None:
    """Why the kernels cannot serve this call, or None if they can."""
    batch, length, heads, _ = v.shape
    if (dtype := jnp.result_type(q)) not in (jnp.bfloat16, jnp.float16):
        return f"needs bfloat16 or float16, and q is {dtype}"
    if 0 in (*q.shape, *v.shape):
        return "needs operands that are not empty"
    if (width := max(q.shape[3], v.shape[3])) > _WIDEST_HEAD:
        return f"needs head sizes of at most {_WIDEST_HEAD}, and got {width}"
    if max(batch, heads, length / stages.CHUNK) > _LONGEST_GRID_AXIS:
        return f"needs at most {_LONGEST_GRID_AXIS} rows, heads and chunks of {stages.CHUNK} tokens"
    return None


def forward(*operands: Array, scale: float, pieces: int | None = None) -> tuple[Array, Array]:
    """The output and the last state."""
    *tokens, state = operands
    _, k, v, _, _ = tokens
    pieces = pieces or count_pieces(k, v, passes=1)
    chunks = _prepare(*(cut(x, pieces) for x in tokens), scale=scale)
    first = _pad(state, 2, 3).mT
    if pieces > 1:
        first = chain(first, *kernels.summarise(chunks, scale=scale))
    out, last = kernels.forward_pass(chunks, first, scale=scale)
    return crop(join(out, pieces), v), crop(last[pieces - 1 :: pieces].mT, state)


def backward(*arrays: Array, scale: float, pieces: int | None = None) -> tuple[Array, ...]:
    """The gradients of the six operands, which the two results' cotangents follow."""
    *tokens, state, dout, dlast = arrays
    pieces = pieces or count_pieces(tokens[1], dout, passes=2)
    chunks = _prepare(*(cut(x, pieces) for x in tokens), scale=scale)
    first, dout, dlast = _pad(state, 2, 3).mT, _pad(cut(dout, pieces), 3), _pad(dlast, 2, 3).mT
    if pieces > 1:
        maps, offsets, doffsets = kernels.summarise(chunks, dout, scale=scale)
        first, dlast = chain(first, maps, offsets), chain(dlast, maps.mT, doffsets, reverse=True)
    states, dnext, dfirst = kernels.backward_passes(chunks, first, dout, dlast, scale=scale)
    k, v, gates, inverse, q, readout = chunks
    head = kernels.Head(gates, v, inverse, states, dout, readout, dnext)
    grads = [join(x, pieces) for x in kernels.chunk_gradients(q, k, head, scale=scale)]
    return *map(crop, grads, tokens), crop(dfirst[::pieces].mT, state)


def recur(*operands: Array, scale: float) -> tuple[Array, Array]:
    """The output and the last state, one token at a time."""
    q, k, v, log_decay, beta, state = operands
    padded = _pad(q, 3), _pad(k, 3), _pad(v, 3), log_decay, beta, _pad(state, 2, 3)
    out, last_state = kernels.recur(*padded, scale=scale)
    return crop(out, v), crop(last_state, state)


def gate_table(
    log_decay: Float[Array, "B T H"], beta: Float[Array, "B T H"]
) -> Float[Array, "B H N gate C"]:
    batch, _, heads = beta.shape
    shape = batch, heads, -1, kernels.CHUNK
    log_decay, beta = (x.mT.reshape(shape) for x in (log_decay, beta))
    coarse, fine = stages.running_sums(log_decay)
    to_end = jnp.exp((coarse[..., -1:] - coarse) + (fine[..., -1:] - fine))
    return kernels.Gates(beta, coarse, fine, jnp.exp(coarse + fine), to_end).table()


def _prepare(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, *, scale: float
) -> "kernels.Operands":
    q, k, v = (_pad(x, 3) for x in (q, k, v))
    gates = gate_table(log_decay, beta)
    inverse, readout = kernels.prepare_pairs(q, k, gates, scale=scale)
    return kernels.Operands(k, v, gates, inverse, q, readout)


def _pad(x: Array, *axes: int) -> Array:
    """Zeros, as tokens or as channels, change no result."""
    return pad(x, dict.fromkeys(axes, kernels.CHUNK))
