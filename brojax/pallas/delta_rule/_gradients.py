"""Each chunk's gradients, in parallel, from the states that the two serial passes left.

A block takes one chunk of one key head, and its value heads in turn: dq and dk are then summed in
shared memory, with no atomics. It works out U and the gradient of beta * R a second time.

A card with less shared memory takes a head's value columns 64 at a time, as the rule treats each
column alone. The smallest also leave the tokens' rows of q, v, dout and the gradients where they
lie in global memory, since an `mma` takes its operands from registers.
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
from brojax.pallas._cards import kernel_card
from brojax.pallas._launch import Cost, index_along, launch, unravel
from brojax.pallas._layouts import PER_ROW, Ref, is_shared, tiled, unhoisted
from brojax.pallas._registers import read, write
from brojax.pallas._tiles import fetch, finish, full, load, matmul, per_row, send, span, start
from brojax.pallas.delta_rule import _chunks as chunks
from brojax.pallas.delta_rule._algebra import COLUMNS, Operands, start_dtarget, start_written
from brojax.pallas.delta_rule._chunks import CHUNK, PAIRS, Gates, down_rows

Keys = Float[Array, "B T Hk dk"]
Gate = Float[Array, "B T H"]


class Head(NamedTuple):
    """What belongs to a value head: whole arrays, or inside the kernel one chunk of each."""

    gates: Any
    v: Any
    inverse: Any
    state: Any
    dout: Any
    readout: Any
    dnext: Any


class _Sums(NamedTuple):
    """For each token: its dbeta, and the gradients of the log decays of four kinds of span."""

    dbeta: jax.Array
    within: jax.Array  # All those between two of the chunk's tokens that hold this token's decay.
    from_start: jax.Array
    to_end: jax.Array
    across: jax.Array  # One share of it.

    def dlog_decay(self) -> jax.Array:
        """A token's decay is part of every span that starts before it and does not end before."""
        up_to = jnp.tri(CHUNK, dtype=bool)
        sides = jnp.where(up_to, self.from_start[..., None], self.to_end[..., None])
        return self.within + (sides + self.across[..., None]).sum(-2)


class _Memory(NamedTuple):
    q: Ref
    k: Ref
    head: Head
    written: Ref
    dtarget: Ref
    dspans: Ref
    dgates: Ref
    dq: Ref
    dk: Ref
    dv: Ref = None

    @property
    def dqk(self) -> Ref:
        """Shared memory is full, so the gradients of Q Kᵀ and K Kᵀ replace what has been used."""
        return self.head.inverse

    @property
    def dkk(self) -> Ref:
        return self.head.readout

    def here(self) -> "_Memory":
        """Each buffer without its leading axis of 1, which is there for `unhoisted` to index."""
        zero = unhoisted(0)
        return jax.tree.map(
            lambda x: x.at[zero] if x is not None and is_shared(x) else x, self, is_leaf=_is_ref
        )


def chunk_gradients(
    q: Keys, k: Keys, head: Head, *, scale: float
) -> tuple[Keys, Keys, Float[Array, "B T H dv"], Gate, Gate]:
    """The gradients of q, k, v, log_decay and beta."""
    batch, heads, count, dv, dk = head.state.shape
    key_heads, dtype = k.shape[2], k.dtype
    plans = (dv, False), (COLUMNS, False), (COLUMNS, True)
    memories = (_memory(dk, width, is_cramped, dtype) for width, is_cramped in plans)
    memory = next(x for x in memories if _tiles.slots_that_fit(x, (), kernel_card().shared_memory))
    parts = dv // memory.written.shape[-1]
    forward, backward = (len(jax.tree.leaves(x)) for x in (memory.head[:4], memory.head[4:]))
    scratch = memory, *map(_tiles.barrier, (2, forward, backward))
    outputs = (
        *(jax.ShapeDtypeStruct(x.shape, dtype) for x in (q, k, head.v)),
        jax.ShapeDtypeStruct((batch, heads, parts, count, len(_Sums._fields), CHUNK), jnp.float32),
    )
    body = functools.partial(_kernel, scale=scale)
    grid = {"batch": batch, "chunk": count, "head": key_heads}
    cost = Cost(
        2 * batch * heads * count * CHUNK * (5 * dk * dv + CHUNK * (6 * dk + 5 * dv + CHUNK))
    )
    dq_all, dk_all, dv_all, table = launch(
        body, (q, k, head), outputs, scratch, name="delta_rule_gradients", grid=grid, cost=cost
    )
    sums = _Sums(*jnp.unstack(table.sum(2), axis=3))
    dlog_decay, dbeta = (lax.collapse(x, 2).mT for x in (sums.dlog_decay(), sums.dbeta))
    return dq_all, dk_all, dv_all, dlog_decay, dbeta


def _memory(dk: int, dv: int, is_cramped: bool, dtype: Any) -> _Memory:
    keys, values, pairs = (tiled(1, CHUNK, width, dtype=dtype) for width in (dk, dv, CHUNK))
    state = tiled(1, dv, dk, dtype=dtype)
    rows, value_rows = (None, None) if is_cramped else (keys, values)
    return _Memory(
        q=rows,
        k=keys,
        head=Head(chunks.gate_memory(1), value_rows, pairs, state, value_rows, pairs, state),
        written=values,
        dtarget=values,
        dspans=tiled(1, *PAIRS, dtype=jnp.bfloat16),  # For float32's range.
        dgates=plgpu.SMEM((1, len(_Sums._fields), CHUNK), jnp.float32),
        dq=rows,
        dk=rows,
    )


def _kernel(inputs: Any, outputs: Any, scratch: Any, *, scale: float) -> None:
    (q_all, k_all, arrays), (dq_all, dk_all, dv_all, dgates_all) = inputs, outputs
    memory, keys_ready, forward_ready, backward_ready = scratch
    (_, heads, parts, *_), width = dgates_all.shape, memory.written.shape[-1]
    b, n, key_head = map(index_along, ("batch", "chunk", "head"))
    tokens, turns = chunks.tokens_of(n), parts * heads // k_all.shape[2]
    q, k, dq, dk = (x.at[b, tokens, key_head] for x in (q_all, k_all, dq_all, dk_all))
    is_cramped = memory.q is None
    if is_cramped:
        memory = memory._replace(q=q, dq=dq, dk=dk)

    def places(turn: jax.Array) -> tuple[Head, Ref, Ref]:
        """Of the operands, of dv and of the gates' gradients."""
        h, part = unravel(key_head * turns + turn, (heads, parts))
        columns = span(part, width)
        table, values, state = (b, h, n), (b, tokens, h, columns), (b, h, n, columns)
        indices = Head(table, values, table, state, values, table, state)
        head = Head(*(x.at[at] for x, at in zip(arrays, indices, strict=True)))
        return head, dv_all.at[values], dgates_all.at[b, h, part, n]

    def fill(turn: jax.Array) -> None:
        copies = list(zip(places(turn)[0], memory.here().head, strict=True))
        for some, ready in ((copies[:4], forward_ready), (copies[4:], backward_ready)):
            fetch([(x, to) for x, to in some if to is not None], ready, when=turn < turns)

    def take_turn(turn: jax.Array) -> None:
        head, dv, dgates = places(turn)
        ours = memory._replace(dv=memory.head.v)
        if is_cramped:
            ours = memory._replace(head=memory.head._replace(v=head.v, dout=head.dout), dv=dv)
        _tiles.wait_for_loads(forward_ready, leaving=1)
        _by_columns(ours, _find_written)
        _tiles.wait_for_loads(backward_ready)
        _by_columns(ours, _find_dtarget)

        s = ours.here()
        gates = chunks.gate_rows(s.head.gates)
        within, dbeta = _through_pairs(s, gates, scale)
        dbeta += _through_values(s, gates)
        if not is_cramped:
            send((s.dv, dv))

        sums = _through_states(ours, scale, within, dbeta)
        # dv and the previous turn's gate gradients have to leave their buffers first.
        _tiles.wait_for_stores(to_leave=True)
        for row, vector in enumerate(sums):
            s.dgates[row] = vector
        send((s.dgates, dgates))
        fill(turn + 1)

    s = memory.here()
    fetch([(k, s.k)] if is_cramped else [(q, s.q), (k, s.k)], keys_ready)
    fill(jnp.int32(0))
    for total in (s.dq, s.dk):
        write(total, full(total.shape, 0.0))
    _tiles.wait_for_loads(keys_ready, leaving=2)
    pl.loop(jnp.int32(0), turns)(take_turn)
    if not is_cramped:
        s = memory.here()
        send((s.dq, dq), (s.dk, dk))
    _tiles.wait_for_stores()


def _by_columns(memory: _Memory, work: Callable[[_Memory, Operands, Any], None]) -> None:
    @pl.loop(0, memory.written.shape[-1] // COLUMNS)
    def _(part: jax.Array) -> None:
        s, columns = memory.here(), pl.ds(part * COLUMNS, COLUMNS)
        gates = chunks.gate_rows(s.head.gates)
        work(s, Operands(s.k, None, gates, s.head.inverse, readout=s.head.readout), columns)


def _find_written(s: _Memory, chunk: Operands, columns: Any) -> None:
    chunk = chunk._replace(values=s.head.v.at[:, columns])
    _, written = start_written(chunk, s.head.state.at[columns])
    write(s.written.at[:, columns], finish(written), transposed=True)


def _find_dtarget(s: _Memory, chunk: Operands, columns: Any) -> None:
    chunk = chunk._replace(values=s.head.dout.at[:, columns])
    dtarget = start_dtarget(chunk, s.head.dnext.at[columns])
    write(s.dtarget.at[:, columns], finish(dtarget), transposed=True)


def _through_pairs(s: _Memory, gates: Gates, scale: float) -> tuple[jax.Array, jax.Array]:
    """Store the gradients of Q Kᵀ and K Kᵀ, and return `within` and a part of dbeta."""
    _tiles.fence()
    products = functools.partial(start, transpose_b=True, only_copied=True)
    first = products(s.head.dout, s.written), products(s.q, s.k)
    between = chunks.between(gates)
    dout_written, qk = finish(first)
    dqk = scale * between * dout_written
    second = products(s.dtarget, s.written), products(s.k, s.k)
    s.dqk[...] = dqk.astype(s.dqk.dtype)
    # On similar keys the two terms of this sum nearly cancel, so neither is rounded before it.
    dspans = dqk * qk
    dtarget_written, kk = finish(second)
    da, beta = chunks.below_diagonal(-between * dtarget_written), down_rows(gates.beta)
    s.dkk[...] = (beta * da).astype(s.dkk.dtype)
    da_kk = da * kk
    dbeta = da_kk.sum(1)
    s.dspans[...] = (dspans + beta * da_kk).astype(s.dspans.dtype)

    # Token m's decay is in the span from j to i where j < m <= i.
    onward = 1 - chunks.below_diagonal(full(PAIRS, 1.0))
    reaching = matmul(onward.astype(s.dspans.dtype), s.dspans)
    return chunks.below_diagonal(reaching).sum(1), dbeta


def _through_values(s: _Memory, gates: Gates) -> jax.Array:
    """Write dv, which may take the place of v, and return v's part of dbeta."""
    dtarget = _read(s.dtarget)
    dbeta = (dtarget * _read(s.head.v)).sum(1)
    write(s.dv, down_rows(gates.beta, dtarget.shape[1]) * dtarget)
    return dbeta


def _through_states(memory: _Memory, scale: float, within: jax.Array, dbeta: jax.Array) -> _Sums:
    """Add this head's dq and dk to their sums, and complete the gates' gradients."""

    def add_channels(part: jax.Array, sums: _Sums) -> _Sums:
        dbeta, within, from_start, to_end, across = sums
        s = memory.here()
        head, gates = s.head, chunks.gate_rows(s.head.gates)
        beta = load(gates.beta, PER_ROW)
        q, k, state, dnext, dq_sum, dk_sum = (
            ref.at[:, pl.ds(part * CHUNK, CHUNK)]
            for ref in (s.q, s.k, head.state, head.dnext, s.dq, s.dk)
        )
        product = functools.partial(start, only_copied=True)  # Sending dv fenced all stores.
        reads = product(head.dout, state), product(s.dtarget, state), product(s.written, dnext)
        for first in range(0, state.shape[0], CHUNK):
            rows = pl.ds(first, CHUNK)
            across += chunks.across(gates) * (_read(state.at[rows]) * _read(dnext.at[rows])).sum(1)
        dq, dk_recall, dk_write = finish(reads)

        dq *= scale * down_rows(gates.from_start)
        from_start += (dq * _read(q)).sum(1)
        whole_dq = product(s.dqk, k, add_to=dq)
        dk_recall *= -down_rows(gates.from_start)
        dk_write *= down_rows(gates.to_end)
        recall = (dk_recall * _read(k)).sum(1)
        to_end += (dk_write * _read(k)).sum(1)
        dk = dk_write + per_row(beta, PAIRS) * dk_recall
        whole_dk = product(s.dqk, q, transpose_a=True, add_to=dk)
        _add_to(dq_sum, finish(whole_dq, leaving=1))
        whole_dk = product(s.dkk, k, transpose_a=True, add_to=finish(whole_dk))
        _add_to(dk_sum, finish(product(s.dkk, k, add_to=finish(whole_dk))))
        return _Sums(dbeta + recall, within, from_start + beta * recall, to_end, across)

    # 64 key channels at a time: all 128 would not fit in the registers.
    zeros = full((CHUNK,), 0.0, layout=PER_ROW)
    sums = _Sums(dbeta, within, zeros, zeros, zeros)
    return lax.fori_loop(0, memory.k.shape[-1] // CHUNK, add_channels, sums)


def _read(ref: Ref) -> jax.Array:
    return read(ref).astype(jnp.float32)


def _add_to(total: Ref, value: jax.Array) -> None:
    write(total, _read(total) + value)


def _is_ref(x: Any) -> bool:
    return not isinstance(x, tuple)
