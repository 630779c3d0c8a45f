"""The XLA path: the stages run over a sequence's chunks, and the token-by-token step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.ops._delta_rule import stages
from brojax.ops._delta_rule.stages import CHUNK, Chunk, State

Inverses = Float[Array, "B H N C C"]


def forward(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: State, *, scale: float
) -> tuple[Array, State, Inverses]:
    """The output, the last state, and each chunk's inverse for the backward."""

    def prepare(operands: tuple[Array, ...]) -> tuple[Chunk, Array]:
        chunk = _open(*operands)
        return chunk, stages.invert(chunk)

    def step(state: State, prepared: tuple[Chunk, Array]) -> tuple[State, tuple[Array, Array]]:
        following, _, written = stages.advance(*prepared, state)
        return following, (state, written)

    def finish(prepared: tuple[Chunk, Array], stepped: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk, inverse = prepared
        out = scale * stages.read(chunk, *stepped)
        return out.swapaxes(1, 2).astype(v.dtype), inverse.astype(v.dtype)

    state, (out, inverses) = _sweep(prepare, step, finish, state, _split(q, k, v, log_decay, beta))
    return _join(out, v.shape[1]), state, jnp.moveaxis(inverses, 0, 2)


def backward(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: State,
    inverses: Inverses,
    dout: Array,
    dstate: State,
    *,
    scale: float,
) -> tuple[Array, ...]:
    """The gradients of the first six operands."""
    chunks = _split(q, k, v, log_decay, beta), jnp.moveaxis(inverses, 2, 0)
    history = _replay(state, chunks)

    def prepare(sliced: Any) -> tuple[Chunk, Array, Array, tuple[Array, ...]]:
        (operands, inverse), dout, past = sliced
        return _open(*operands), inverse.astype(jnp.float32), scale * _by_head(dout), past

    def step(dnext: State, prepared: Any) -> tuple[State, tuple[Array, Array]]:
        chunk, inverse, dout, _ = prepared
        dstate, dtarget = stages.retreat(chunk, inverse, dout, dnext)
        return dstate, (dnext, dtarget)

    def finish(prepared: Any, stepped: tuple[Array, Array]) -> tuple[Array, ...]:
        chunk, _, dout, past = prepared
        dq, dk, dv, *dgates = stages.chunk_gradients(chunk, *past, dout, *stepped)
        wide = _sum_groups(dq, q.shape[2]), _sum_groups(dk, q.shape[2]), dv
        grads = *(x.astype(v.dtype) for x in wide), *(x[..., 0] for x in dgates)
        return tuple(x.swapaxes(1, 2) for x in grads)

    operands = chunks, _chunked(dout), history
    dstate, grads = _sweep(prepare, step, finish, dstate, operands, reverse=True)
    return *(_join(x, v.shape[1]) for x in grads), dstate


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


def _replay(state: State, chunks: Any) -> tuple[Array, Array, Array]:
    """Each chunk's entering state, R and U, which the forward does not keep."""

    def prepare(sliced: Any) -> tuple[Chunk, Array]:
        operands, inverse = sliced
        return _open(*operands), inverse.astype(jnp.float32)

    def step(state: State, prepared: tuple[Chunk, Array]) -> tuple[State, tuple[Array, ...]]:
        following, missed, written = stages.advance(*prepared, state)
        return following, (state, missed, written)

    return _sweep(prepare, step, lambda _, stepped: stepped, state, chunks)[1]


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

    An accelerator runs those two on all chunks at once. A CPU takes one chunk through all three,
    while it is in the cache.
    """
    if not _is_cache_bound():
        prepared = jax.vmap(prepare)(chunks)
        state, stepped = lax.scan(step, state, prepared, reverse=reverse)
        return state, jax.vmap(finish)(prepared, stepped)

    def all_stages(state: State, chunk: Any) -> tuple[State, Any]:
        prepared = prepare(chunk)
        state, stepped = step(state, prepared)
        return state, finish(prepared, stepped)

    return lax.scan(all_stages, state, chunks, reverse=reverse)


def _is_cache_bound() -> bool:
    return jax.default_backend() == "cpu"


def _split(q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, ...]:
    sums = stages.running_sums(_chunked(log_decay).swapaxes(2, 3)).swapaxes(0, 1)
    return _chunked(q), _chunked(k), _chunked(v), sums, _chunked(beta)


def _open(q: Array, k: Array, v: Array, sums: Array, beta: Array) -> Chunk:
    q, k = (_repeat_groups(_by_head(x), v.shape[2]) for x in (q, k))
    return Chunk(q, k, _by_head(v), _by_head(beta)[..., None], *stages.decays(sums))


def _chunked(x: Float[Array, "B T *rest"]) -> Float[Array, "N B C *rest"]:
    """Tokens of zeros fill the last chunk: they neither decay the state nor write to it."""
    batch, length, *rest = x.shape
    x = jnp.pad(x, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * len(rest))
    return x.reshape(batch, x.shape[1] // CHUNK, CHUNK, *rest).swapaxes(0, 1)


def _join(x: Float[Array, "N B C *rest"], length: int) -> Float[Array, "B T *rest"]:
    return lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length]


def _by_head(x: Float[Array, "B C H *rest"]) -> Float[Array, "B H C *rest"]:
    return x.swapaxes(1, 2).astype(jnp.float32)


def _repeat_groups(x: Float[Array, "B Hk *rest"], heads: int) -> Float[Array, "B H *rest"]:
    return x if x.shape[1] == heads else jnp.repeat(x, heads // x.shape[1], 1)


def _sum_groups(x: Float[Array, "B H C D"], key_heads: int) -> Float[Array, "B Hk C D"]:
    batch, heads, *rest = x.shape
    if heads == key_heads:
        return x
    return x.reshape(batch, key_heads, heads // key_heads, *rest).sum(2)
