"""The two 64 x 64 matrices that relate a chunk's tokens. Each chunk and head has its own block."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import Cost, index_along, launch
from brojax.pallas._layouts import Ref, tiled
from brojax.pallas._tiles import fetch, iota, matmul, per_row, send, store
from brojax.pallas.delta_rule import _chunks as chunks
from brojax.pallas.delta_rule._chunks import CHUNK, PAIRS, GateTable

PairTable = Float[Array, "B H N C C"]


def prepare_pairs(
    q: Float[Array, "B T Hk dk"], k: Float[Array, "B T Hk dk"], gates: GateTable, *, scale: float
) -> tuple[PairTable, PairTable]:
    """The inverse (I + A)⁻¹ and the readout `(scale * between * Q Kᵀ) (I + A)⁻¹`, in q's dtype.

    The readout takes beta * R straight to the output. On similar keys the rows of U nearly cancel,
    so an output summed from them would magnify their rounding.
    """
    batch, heads, count = gates.shape[:3]
    group = heads // k.shape[2]

    def body(inputs: Any, outputs: Any, scratch: Any) -> None:
        q_all, k_all, gates_all = inputs
        inverses, readouts = outputs
        q, k, table, scores, a, partial, staging, ready = scratch
        b, n, h = map(index_along, ("batch", "chunk", "head"))
        keys = b, chunks.tokens_of(n), jax.lax.div(h, jnp.int32(group))
        copies = (q_all.at[keys], q), (k_all.at[keys], k), (gates_all.at[b, h, n], table)
        fetch(copies, ready)
        _tiles.wait_for_loads(ready)

        gates = chunks.gate_rows(table)
        between = chunks.between(gates)
        qk = between * matmul(q, k, transpose_b=True, only_copied=True)
        # q may be of any size, so each row is brought into float16's range.
        largest = jnp.maximum(jnp.abs(qk).max(1), 1e-30)
        scores[...] = (qk * per_row(1 / largest, PAIRS)).astype(scores.dtype)

        kk = matmul(k, k, transpose_b=True, only_copied=True)
        effects = chunks.below_diagonal(chunks.down_rows(gates.beta) * between * kk)
        inverse = _invert(effects, a, partial)
        staging[...] = inverse.astype(staging.dtype)
        send((staging, inverses.at[b, h, n]))

        partial[...] = inverse.astype(partial.dtype)
        readout = per_row(scale * largest, PAIRS) * matmul(scores, partial)
        _tiles.wait_for_stores(to_leave=True)
        store(readout, staging, readouts.at[b, h, n])

    result = jax.ShapeDtypeStruct((batch, heads, count, *PAIRS), q.dtype)
    keys = tiled(CHUNK, k.shape[3], dtype=k.dtype)
    # The inverse's entries are near 1 or below, so float16's three extra bits cost no range.
    operand = tiled(*PAIRS, dtype=jnp.float16)
    staging, ready = tiled(*PAIRS, dtype=q.dtype), _tiles.barrier(3)
    return launch(
        body,
        (q, k, gates),
        (result, result),
        (keys, keys, chunks.gate_memory(), operand, operand, operand, staging, ready),
        name="delta_rule_pairs",
        grid={"batch": batch, "chunk": count, "head": heads},
        cost=Cost(2 * result.size * (2 * k.shape[3] + 11 * CHUNK)),
    )


def _invert(effects: jax.Array, a: Ref, partial: Ref) -> jax.Array:
    """(I + A)⁻¹ by block forward substitution, doubling the inverted diagonal blocks each round."""
    a[...] = effects.astype(a.dtype)
    # Two tokens share a diagonal block of size s, a power of two, where this is below s.
    apart = iota(PAIRS, 0) ^ iota(PAIRS, 1)
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, -effects, 0.0))
    for size in (2, 4, 8, 16, 32):
        rounded = inverse.astype(partial.dtype)
        partial[...] = rounded
        # The inverse is block diagonal so far, so masking this product equals masking A.
        product = jnp.where((apart & -size) == size, -matmul(rounded, a), 0.0)
        inverse = matmul(product.astype(partial.dtype), partial, add_to=inverse)
    return inverse
