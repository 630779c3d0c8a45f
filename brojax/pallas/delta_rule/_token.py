"""A delta net's work on one token, from its convolution to its gated norm, in one kernel.

A block takes one value head. Its state arrives while the vectors are prepared, and is overwritten.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from brojax.pallas import _tiles
from brojax.pallas._launch import Cost, index_along, launch_updating
from brojax.pallas._layouts import PER_COLUMN, PER_ROW, TILE, Ref, tiled
from brojax.pallas._tiles import load, span
from brojax.pallas.delta_rule._step import advance_token

_COLUMNS = 64  # Of the state, in the registers at once.


@functools.partial(jax.jit, static_argnames="epsilon")
def mix_token(
    projections: tuple[Array, Array, Array, Array],
    cache: tuple[Float[Array, "B H 128 128"], Float[Array, "B earlier channels"]],
    weights: tuple[Array, Array, Array, Array],
    *,
    epsilon: float,
) -> tuple[Float[Array, "B 1 values"], tuple[Array, Array]]:
    """It takes and returns what the op of this name does."""
    (state, history), (_, z, *_) = cache, projections
    (batch, heads, size, _), (_, earlier, channels) = state.shape, history.shape
    key_heads = (channels // size - heads) // 2
    group, one_each = heads // key_heads, plgpu.Layout.WG_STRIDED((size,), vec_size=1)
    # XLA picks all these apart in one launch. With this copy, the history can be overwritten.
    joined = jnp.concatenate([x.reshape(batch, -1) for x in (history, *projections)], 1)
    z_start = (earlier + 1) * channels
    a_start = z_start + heads * size

    def read(ref: Ref) -> Array:
        return load(ref, one_each).astype(jnp.float32)

    def body(old: Ref, new: Ref, inputs: Any, outputs: Any, scratch: Any) -> None:
        (joined, (taps, dt_bias, log_a, norm_scale)), (mixed, new_history) = inputs, outputs
        state, (q, k, v, out), ready = scratch
        b, h = index_along("batch"), index_along("head")
        key_head = lax.div(h, jnp.int32(group))
        _tiles.fetch([(old.at[b, h], state)], ready)

        def convolved(part: Array, *, keeps_history: Any) -> Array:
            starts = (tap * channels + part * size for tap in range(earlier + 1))
            window = [read(joined.at[b, pl.ds(start, size)]) for start in starts]

            @pl.when(keeps_history)
            def _() -> None:
                for tap, x in enumerate(window[1:]):
                    new_history[b, tap, span(part, size)] = x.astype(new_history.dtype)

            terms = [x * read(taps.at[tap, 0, span(part, size)]) for tap, x in enumerate(window)]
            return _silu(sum(terms[1:], terms[0]))

        for ref, part in ((q, key_head), (k, key_heads + key_head)):
            x = convolved(part, keeps_history=h == key_head * group)
            ref[...] = x * lax.rsqrt((x * x).sum() + 1e-6)
        v[...] = convolved(2 * key_heads + h, keeps_history=True)
        a, beta = (joined[b, start + h].astype(jnp.float32) for start in (a_start, a_start + heads))
        rate = jnp.exp(log_a[h].astype(jnp.float32))
        gates = -rate * _softplus(a + dt_bias[h].astype(jnp.float32)), 1 / (1 + jnp.exp(-beta))

        _tiles.wait_for_loads(ready)
        for start in range(0, size, _COLUMNS):
            columns = pl.ds(start, _COLUMNS)
            vectors = load(q, PER_ROW), load(k, PER_ROW), load(v.at[columns], PER_COLUMN)
            before = plgpu.layout_cast(state[:, columns], TILE)
            out[columns], state[:, columns] = advance_token(*vectors, *gates, before)
        _tiles.send((state, new.at[b, h]))

        x = read(out) * size**-0.5
        x *= lax.rsqrt((x * x).sum() / size + epsilon) * read(norm_scale)
        x *= _silu(read(joined.at[b, pl.ds(z_start + h * size, size)]))
        mixed[b, 0, span(h, size)] = x.astype(mixed.dtype)
        _tiles.wait_for_stores()

    vectors = [plgpu.SMEM((size,), jnp.float32)] * 4
    (mixed, history), state = launch_updating(
        body,
        state,
        (joined, weights),
        tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (z, history)),
        (tiled(size, size, dtype=jnp.float32), vectors, _tiles.barrier(1)),
        name="delta_net_token",
        grid={"batch": batch, "head": heads},
        cost=Cost(7 * state.size),
    )
    return mixed, (state, history)


def _silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))


def _softplus(x: Array) -> Array:
    """Mosaic has no `log1p`, so a series stands in where `1 + small` would round too much."""
    small = jnp.exp(-jnp.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return jnp.maximum(x, 0.0) + jnp.where(small < 1 / 16, series, jnp.log(1 + small))
