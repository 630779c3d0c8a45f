"""The algebra of one chunk of tokens, forward and backward, in float32.

With S the state that enters the chunk, and the gates of `Chunk` scaling rows:

    R = V - from_start * K S                    what S fails to recall
    A = beta * between * K Kᵀ                   below the diagonal; each write's effect on the next
    U = (I + A)⁻¹ (beta * R)                    what each token writes
    O = from_start * Q S + (between * Q Kᵀ) U
    S' = across * S + Kᵀ (to_end * U)

Every array has the batch and the value heads as its leading axes. On an accelerator q and k stay
in 16 bits, where their products with each other are exact.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax._target import target

CHUNK = 64
# exp of this is exactly zero in float32, so stronger decays need not be told apart.
FORGET = -128.0

Keys = Float[Array, "B H C dk"]
Values = Float[Array, "B H C dv"]
Pairs = Float[Array, "B H C C"]
Gate = Float[Array, "B H C 1"]
State = Float[Array, "B H dk dv"]

_BELOW = np.tri(CHUNK, k=-1, dtype=bool)
_UP_TO = np.tri(CHUNK, dtype=bool)


class Chunk(NamedTuple):
    """A chunk's operands, with the share of the state that survives each span of its tokens."""

    q: Keys
    k: Keys
    v: Values
    beta: Gate
    from_start: Gate
    to_end: Gate
    between: Pairs
    """From token j to token i at [i, j], and zero above the diagonal."""

    @property
    def across(self) -> Float[Array, "B H 1 1"]:
        return self.from_start[..., -1:, :]


def precision_for(dtype: DTypeLike) -> AbstractContextManager[None]:
    """Of the float32 products, for operands of this dtype. A CPU never rounds their factors.

    A TPU's default, bfloat16, is up to 2% off on similar keys, whose writes nearly cancel.
    `"high"` keeps at least 11 bits, which is enough for results in bfloat16 alone.
    """
    if target().is_cpu or jax.config.jax_default_matmul_precision in ("highest", "float32"):
        return nullcontext()
    return jax.default_matmul_precision("high" if dtype == jnp.bfloat16 else "highest")


def running_sums(log_decay: Float[Array, "*batch C"]) -> Float[Array, "2 *batch C"]:
    """Cumulative log decay as a coarse and a fine part, whose differences lose no precision.

    A plain sum would round away the weak decays that follow a strong one. The coarse part adds
    multiples of 1/256 and so is exact; the fine part stays small.
    """
    log_decay = jnp.maximum(log_decay, FORGET)
    coarse = jnp.round(log_decay * 256) / 256
    return jnp.cumsum(jnp.stack([coarse, log_decay - coarse]), -1)


def decays(sums: Float[Array, "2 B H C"]) -> tuple[Gate, Gate, Pairs]:
    """A `Chunk`'s `from_start`, `to_end` and `between`."""
    coarse, fine = sums[0][..., None], sums[1][..., None]
    spans = (coarse - coarse.mT) + (fine - fine.mT)
    between = jnp.exp(jnp.where(_UP_TO, spans, -jnp.inf))
    return jnp.exp(coarse + fine), between[..., -1, :, None], between


def invert(chunk: Chunk) -> Pairs:
    """(I + A)⁻¹ by block forward substitution, which is stable where a power series is not."""
    a = chunk.beta * chunk.between * _times_transposed(chunk.k, chunk.k)
    half = CHUNK // 2
    # Inverting the two halves on their own takes a quarter of the arithmetic.
    top, bottom = _invert_blocks(jnp.stack([a[..., :half, :half], a[..., half:, half:]]))
    corner = -bottom @ a[..., half:, :half] @ top
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


def _invert_blocks(a: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """(I + a)⁻¹ from a's entries below the diagonal, doubling the inverted blocks each round."""
    size = a.shape[-1]
    row, column = np.indices((size, size), np.int32)
    # The level at which two tokens first share a diagonal block, of size 2 << level.
    levels = np.where(row > column, np.frexp(row ^ column)[1] - 1, -1)

    def double_blocks(level: Array, inverse: Array) -> Array:
        return inverse - inverse @ jnp.where(level == levels, a, 0) @ inverse

    pairs = np.eye(size, dtype=np.float32) - jnp.where(levels == 0, a, 0)
    return lax.fori_loop(1, size.bit_length() - 1, double_blocks, pairs)


def advance(chunk: Chunk, inverse: Pairs, state: State) -> tuple[State, Values]:
    """The serial step: the next state and U."""
    missed = chunk.v - chunk.from_start * (chunk.k @ state)
    written = inverse @ (chunk.beta * missed)
    state = chunk.across * state + _transposed_times(chunk.k, chunk.to_end * written)
    return state, written


def erasure(chunk: Chunk, inverse: Pairs) -> Float[Array, "B H dk dk"]:
    """E such that `advance` gives `across * S - E S`, plus a part that does not depend on S."""
    recalled = inverse @ (chunk.beta * chunk.from_start * chunk.k)
    return _transposed_times(chunk.k, chunk.to_end * recalled)


def scores(chunk: Chunk) -> Pairs:
    return chunk.between * _times_transposed(chunk.q, chunk.k)


def read(chunk: Chunk, state: State, written: Values) -> Values:
    return chunk.from_start * (chunk.q @ state) + scores(chunk) @ written


def retreat(chunk: Chunk, inverse: Pairs, dout: Values, dnext: State) -> tuple[State, Values]:
    """The serial step of the backward: the gradients of the entering state and of beta * R."""
    dwritten = _transposed_times(scores(chunk), dout) + chunk.to_end * (chunk.k @ dnext)
    dtarget = _transposed_times(inverse, dwritten)
    dstate = (
        chunk.across * dnext
        + _transposed_times(chunk.q, chunk.from_start * dout)
        - _transposed_times(chunk.k, chunk.from_start * chunk.beta * dtarget)
    )
    return dstate, dtarget


def chunk_gradients(
    chunk: Chunk,
    state: State,
    written: Values,
    dout: Values,
    dnext: State,
    dtarget: Values,
) -> tuple[Keys, Keys, Values, Gate, Gate]:
    """The gradients of q, k, v, log_decay and beta, given both passes' results for this chunk."""
    q, k, v, beta, from_start, to_end, between = chunk

    # Through the two states.
    dq_read = from_start * _times_transposed(dout, state)
    dk_recall = -from_start * _times_transposed(dtarget, state)
    dk_write = to_end * _times_transposed(written, dnext)

    # Through Q Kᵀ and K Kᵀ. The gradient of A is -dtarget Uᵀ, which needs no further inverse.
    dqk = between * _times_transposed(dout, written)
    da = jnp.where(_BELOW, -between * _times_transposed(dtarget, written), 0)
    dkk = beta * da
    qk, kk = _times_transposed(q, k), _times_transposed(k, k)
    dq = dq_read + dqk @ k
    dk = beta * dk_recall + dk_write + _transposed_times(dqk, q) + (dkk + dkk.mT) @ k
    recall = _row_sums(k * dk_recall)
    dbeta = _row_sums(dtarget * v) + recall + _row_sums(da * kk)

    # A token's decay is part of every span that starts before it and ends at or after it. Adding
    # up just those, and cancelling nothing, leaves exact zeros where the state was forgotten.
    from_entry = _row_sums(q * dq_read) + beta * recall
    with precision_for(jnp.float32):
        from_earlier = (dqk * qk + dkk * kk) @ _BELOW.T.astype(np.float32)
    to_exit = _row_sums(k * dk_write)
    spans = jnp.where(_UP_TO, from_entry + from_earlier, to_exit).sum(-2)[..., None]
    dlog_decay = spans + chunk.across * (state * dnext).sum((-2, -1), keepdims=True)
    return dq, dk, beta * dtarget, dlog_decay, dbeta


def _times_transposed(a: Array, b: Array) -> Array:
    return _contract(a, b, 3)


def _transposed_times(a: Array, b: Array) -> Array:
    return _contract(a, b, 2)


def _contract(a: Array, b: Array, axis: int) -> Array:
    """Two 16-bit factors are multiplied as they are, which is exact."""
    dtype, axes = jnp.result_type(a, b), (((axis,), (axis,)), ((0, 1), (0, 1)))
    return lax.dot_general(
        a.astype(dtype), b.astype(dtype), axes, preferred_element_type=jnp.float32
    )


def _row_sums(x: Array) -> Gate:
    return x.sum(-1, keepdims=True)
