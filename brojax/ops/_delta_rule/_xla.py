"""The XLA path: the stages run over a sequence's chunks, and the token-by-token step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax._target import target
from brojax.ops._delta_rule import _stages as stages
from brojax.ops._delta_rule._stages import CHUNK, Chunk, State
from brojax.ops._vjp import recomputed

_UNROLL = 4  # Chunks in one round of an accelerator's loop, which share its slices and its counter.


def forward(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: State, *, scale: float
) -> tuple[Array, State]:
    """The output and the last state."""

    def read(chunk: Chunk, past: _Past) -> Array:
        out = scale * stages.read(chunk, past.state, past.written)
        return out.swapaxes(1, 2).astype(v.dtype)

    with stages.precision_for(v.dtype):
        state, out = _advance_through(_split(q, k, v, log_decay, beta), state, read)
    return _join(out, v.shape[1]), state


def backward(*arrays: Array, scale: float) -> tuple[Array, ...]:
    """The gradients of the six operands, which the two results' cotangents follow."""
    q, k, v, log_decay, beta, state, dout, dlast = arrays
    chunks = _split(q, k, v, log_decay, beta)

    def prepare(sliced: Any) -> tuple[Chunk, Array, _Past, Array]:
        operands, past, dout = sliced
        return _open(*operands), past.inverse, past, scale * _by_head(dout)

    def step(dnext: State, prepared: Any) -> tuple[State, tuple[Array, Array]]:
        chunk, inverse, _, dout = prepared
        dstate, dtarget = stages.retreat(chunk, inverse, dout, dnext)
        return dstate, (dnext, dtarget)

    def finish(prepared: Any, stepped: tuple[Array, Array]) -> tuple[Array, ...]:
        chunk, _, past, dout = prepared
        grads = stages.chunk_gradients(chunk, past.state, past.written, dout, *stepped)
        dq, dk, dv, dlog_decay, dbeta = grads
        wide = _sum_groups(dq, q.shape[2]), _sum_groups(dk, q.shape[2]), dv
        by_head = *(x.astype(v.dtype) for x in wide), dlog_decay[..., 0], dbeta[..., 0]
        return tuple(x.swapaxes(1, 2) for x in by_head)

    with stages.precision_for(v.dtype):
        _, history = _advance_through(chunks, state, lambda _, past: past)
        sliced = chunks, history, _chunked(dout)
        dfirst, grads = _sweep(prepare, step, finish, dlast, sliced, reverse=True)
    return *(_join(x, v.shape[1]) for x in grads), dfirst


def recur(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: State, *, scale: float
) -> tuple[Array, State]:
    """The output and the last state, one token at a time."""

    def step(state: State, token: tuple[Array, ...]) -> tuple[State, Array]:
        q, k, v, log_decay, beta = (x.astype(jnp.float32) for x in token)
        q, k = (_repeat_groups(x, v.shape[1])[..., None] for x in (q, k))
        # Sums of products, as a GPU or TPU would round the state on its way into a matmul.
        decay = jnp.exp(log_decay)[..., None]
        written = beta[..., None] * (v - decay * (k * state).sum(-2))
        state = decay[..., None] * state + k * written[..., None, :]
        return state, scale * (q * state).sum(-2)

    tokens = tuple(x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta))
    state, out = lax.scan(step, state, tokens)
    return out.swapaxes(0, 1).astype(v.dtype), state


class _Past(NamedTuple):
    """What the forward recurrence works out for a chunk."""

    inverse: Array
    state: Array  # The one that enters.
    written: Array


def _advance_through(
    chunks: Any, state: State, finish: Callable[[Chunk, _Past], Any]
) -> tuple[State, Any]:
    """The last state, and what `finish` makes of each chunk."""

    def prepare(operands: tuple[Array, ...]) -> tuple[Chunk, Array]:
        chunk = _open(*operands)
        return chunk, stages.invert(chunk)

    def step(state: State, prepared: tuple[Chunk, Array]) -> tuple[State, _Past]:
        chunk, inverse = prepared
        following, written = stages.advance(chunk, inverse, state)
        return following, _Past(inverse, state, written)

    return _sweep(prepare, step, lambda prepared, past: finish(prepared[0], past), state, chunks)


def _sweep(
    prepare: Callable[[Any], Any],
    step: Callable[[State, Any], tuple[State, Any]],
    finish: Callable[[Any, Any], Any],
    state: State,
    chunks: Any,
    *,
    reverse: bool = False,
) -> tuple[State, Any]:
    """Scan `step` over the chunks, between two stages that treat each chunk on its own.

    `prepare` gives the chunk and its inverse first. A CPU takes one chunk through all three, while
    it is in the cache. An accelerator runs each on all chunks at once: `step` is an affine map of
    the state, so only one product for each chunk has to wait for the chunk before.
    """
    if not target().is_cpu:
        prepared = jax.vmap(prepare)(chunks)

        def as_map(prepared: Any) -> tuple[Array, Array, State]:
            chunk, inverse, *_ = prepared
            erasure = stages.erasure(chunk, inverse)
            offset, _ = step(jnp.zeros_like(state), prepared)
            return chunk.across, erasure.mT if reverse else erasure, offset

        def link(state: State, affine: tuple[Array, ...]) -> tuple[State, State]:
            across, erasure, offset = affine
            return across * state - erasure @ state + offset, state

        maps = jax.vmap(as_map)(prepared)
        state, entering = lax.scan(link, state, maps, reverse=reverse, unroll=_UNROLL)
        _, stepped = jax.vmap(step)(entering, prepared)
        return state, jax.vmap(finish)(prepared, stepped)

    def all_stages(state: State, chunk: Any) -> tuple[State, Any]:
        prepared = prepare(chunk)
        state, stepped = step(state, prepared)
        return state, finish(prepared, stepped)

    return lax.scan(recomputed(all_stages), state, chunks, reverse=reverse)


def _split(q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, ...]:
    sums = stages.running_sums(_chunked(log_decay).swapaxes(2, 3)).swapaxes(0, 1)
    return _chunked(q), _chunked(k), _chunked(v), sums, _chunked(beta)


def _open(q: Array, k: Array, v: Array, sums: Array, beta: Array) -> Chunk:
    dtype = jnp.float32 if target().is_cpu else k.dtype
    q, k = (_repeat_groups(_by_head(x, dtype), v.shape[2]) for x in (q, k))
    return Chunk(q, k, _by_head(v), _by_head(beta)[..., None], *stages.decays(sums))


def _chunked(x: Float[Array, "B T *rest"]) -> Float[Array, "N B C *rest"]:
    """Tokens of zeros fill the last chunk: they neither decay the state nor write to it."""
    batch, length, *rest = x.shape
    x = jnp.pad(x, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * len(rest))
    return x.reshape(batch, x.shape[1] // CHUNK, CHUNK, *rest).swapaxes(0, 1)


def _join(x: Float[Array, "N B C *rest"], length: int) -> Float[Array, "B T *rest"]:
    return lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length]


def _by_head(
    x: Float[Array, "B C H *rest"], dtype: DTypeLike = jnp.float32
) -> Float[Array, "B H C *rest"]:
    return x.swapaxes(1, 2).astype(dtype)


def _repeat_groups(x: Float[Array, "B Hk *rest"], heads: int) -> Float[Array, "B H *rest"]:
    return x if x.shape[1] == heads else jnp.repeat(x, heads // x.shape[1], 1)


def _sum_groups(x: Float[Array, "B H C D"], key_heads: int) -> Float[Array, "B Hk C D"]:
    batch, heads, *rest = x.shape
    if heads == key_heads:
        return x
    return x.reshape(batch, key_heads, heads // key_heads, *rest).sum(2)
