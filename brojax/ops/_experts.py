"""Runs each token through the experts chosen for it, at a cost that follows those choices.

The (token, expert) pairs are sorted by expert, and each expert's run is padded to whole tiles. A
tile then needs one expert's weights, so a loop over the filled tiles does plain matrix products.
No pair is dropped, however uneven the routing.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from brojax._target import target
from brojax.ops._vjp import define_op
from brojax.sharding import per_shard, vary_like


def routed_experts(
    x: Float[Array, "*batch C"],
    chosen: Int[Array, "*batch k"],
    shares: Float[Array, "*batch k"],
    gate_up: Float[Array, "E C 2*I"],
    down: Float[Array, "E I C"],
) -> Float[Array, "*batch C"]:
    """`Σⱼ shares[j]·swiglu(x @ gate_up[e]) @ down[e]` with `e = chosen[j]`, in the dtype of x.

    The backward saves the operands, and recomputes the hidden layer.
    """
    if x.size == 0:
        return x

    def local(x: Array, chosen: Array, shares: Array, *weights: Array) -> Array:
        tokens = (a.reshape(-1, a.shape[-1]) for a in (x, chosen, shares))
        tiling = choose_tiling(chosen.size, len(down))
        return _routed(*tokens, *weights, tiling=tiling).reshape(x.shape)

    # Each device sorts its own tokens: sorting them all together would gather the batch.
    batch = "b" if x.ndim > 1 else ""
    axes = (batch, batch, batch, "", "")
    return per_shard(local, x, chosen, shares, gate_up, down, axes=axes, result_axes=batch)


class Tiling(NamedTuple):
    rows: int  # In a tile.
    group: int  # Tiles in one step of the loop.


def choose_tiling(pairs: int, experts: int) -> Tiling:
    """A tile holds a little more than an expert's mean run, since each copies its weights.

    A CPU takes one tile while it is in the cache. Only many at once fill an accelerator.
    """
    unit, most, group = (8, 256, 1) if target().is_cpu else (32, 512, 32)
    if 2 * pairs <= experts:  # Decoding: few pairs share an expert, so each fetches its own.
        return Tiling(1, group)
    return Tiling(min(unit * math.ceil(1.25 * pairs / experts / unit), most), group)


class _Plan(NamedTuple):
    experts: Int[Array, "steps group"]  # Of each tile.
    pairs: Int[Array, "steps group rows"]  # In each slot; N·k where the slot is padding.
    slots: Int[Array, "N k"]  # Of each pair.
    filled_steps: Int[Array, ""]


def _plan(chosen: Int[Array, "N k"], num_experts: int, tiling: Tiling) -> _Plan:
    flat, rows = chosen.ravel(), tiling.rows
    most_tiles = (flat.size + min(num_experts, flat.size) * (rows - 1)) // rows
    group = min(tiling.group, most_tiles)
    steps = -(-most_tiles // group)

    pairs = jnp.arange(flat.size)
    if rows == 1:
        slots, filled_tiles = pairs, jnp.asarray(flat.size)
    else:
        experts, order = lax.sort_key_val(flat, vary_like(pairs, flat))
        counts = jnp.bincount(flat, length=num_experts)
        padding = -counts % rows
        sorted_slots = pairs + (jnp.cumsum(padding) - padding)[experts]
        slots = jnp.zeros_like(order).at[order].set(sorted_slots, unique_indices=True)
        filled_tiles = (counts + padding).sum() // rows

    in_slots = jnp.full(steps * group * rows, flat.size).at[slots].set(pairs, unique_indices=True)
    in_slots = in_slots.reshape(steps, group, rows)
    tile_experts = flat.at[in_slots[..., 0]].get(mode="clip")
    return _Plan(tile_experts, in_slots, slots.reshape(chosen.shape), -(-filled_tiles // group))


@functools.partial(jax.jit, static_argnames="tiling")
def _forward(*operands: Array, tiling: Tiling) -> tuple[Array, tuple[Array, ...]]:
    x, chosen, shares, gate_up, down = _narrowed(*operands)
    plan = _plan(chosen, len(down), tiling)

    def step(i: Array, outputs: Array) -> Array:
        experts, tokens = plan.experts[i], plan.pairs[i] // chosen.shape[1]
        gate, up = _project(_take(x, tokens), _fetch(gate_up, experts, x.dtype))
        hidden = (jax.nn.silu(gate) * up).astype(x.dtype)
        output = _product("gri,gic->grc", hidden, _fetch(down, experts, x.dtype))
        return outputs.at[i].set(output.astype(x.dtype))

    outputs = vary_like(jnp.zeros((*plan.pairs.shape, x.shape[1]), x.dtype), x)
    outputs = lax.fori_loop(0, plan.filled_steps, step, outputs)
    return _collect(outputs, plan, shares).astype(x.dtype), operands


@functools.partial(jax.jit, static_argnames="tiling")
def _backward(operands: tuple[Array, ...], g: Array, *, tiling: Tiling) -> tuple[Array | None, ...]:
    x, chosen, shares, gate_up, down = _narrowed(*operands)
    plan = _plan(chosen, len(down), tiling)

    def step(i: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
        dinputs, dshares, dgate_up, ddown = grads
        experts, tokens = plan.experts[i], plan.pairs[i] // chosen.shape[1]
        inputs, doutput = _take(x, tokens), _take(g, tokens)
        share = _take(shares.ravel(), plan.pairs[i])[..., None]
        first = _fetch(gate_up, experts, x.dtype)

        gate, up = _project(inputs, first)
        sigmoid = jax.nn.sigmoid(gate)
        hidden = gate * sigmoid * up
        # The share scales the hidden layer here, so its gradient needs no expert's output.
        dscaled = _product("grc,gic->gri", doutput, _fetch(down, experts, x.dtype))
        dhidden = share * dscaled
        dgate = dhidden * up * sigmoid * (1 + gate * (1 - sigmoid))
        dprojected = jnp.concatenate([dgate, dhidden * gate * sigmoid], -1).astype(x.dtype)
        scaled = (share * hidden).astype(x.dtype)
        return (
            dinputs.at[i].set(_product("grf,gcf->grc", dprojected, first).astype(x.dtype)),
            dshares.at[i].set((dscaled * hidden).sum(-1)),
            _accumulate(dgate_up, experts, _product("grc,grf->gcf", inputs, dprojected)),
            _accumulate(ddown, experts, _product("gri,grc->gic", scaled, doutput)),
        )

    zeros = (
        jnp.zeros((*plan.pairs.shape, x.shape[1]), x.dtype),
        *(jnp.zeros(a.shape, jnp.float32) for a in (plan.pairs, gate_up, down)),
    )
    dinputs, dshares, *dweights = lax.fori_loop(0, plan.filled_steps, step, vary_like(zeros, x))
    dx = _collect(dinputs, plan, jnp.ones_like(shares))
    return dx, None, dshares.ravel()[plan.slots], *dweights


def _narrowed(x: Array, chosen: Array, shares: Array, *weights: Array) -> tuple[Array, ...]:
    """On a mesh, XLA moves a cast of all the experts before their gather, which halves that."""
    if (
        jax.sharding.get_abstract_mesh().manual_axes
        and x.dtype.itemsize < weights[0].dtype.itemsize
    ):
        weights = tuple(w.astype(x.dtype) for w in weights)
    return x, chosen, shares, *weights


def _take(rows: Array, index: Array) -> Array:
    """Padding lies past the end and reads zeros, so it adds to no gradient."""
    return rows.at[index].get(mode="fill", fill_value=0)


def _fetch(weights: Array, experts: Int[Array, " group"], dtype: Any) -> Array:
    if len(experts) == 1:
        return lax.dynamic_index_in_dim(weights, experts[0]).astype(dtype)
    return weights[experts].astype(dtype)


def _accumulate(total: Array, experts: Int[Array, " group"], parts: Array) -> Array:
    if len(experts) == 1:
        parts += lax.dynamic_index_in_dim(total, experts[0])
        return lax.dynamic_update_index_in_dim(total, parts, experts[0], 0)
    return total.at[experts].add(parts)


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _project(inputs: Array, gate_up: Array) -> list[Array]:
    return jnp.split(_product("grc,gcf->grf", inputs, gate_up), 2, -1)


def _collect(by_slot: Array, plan: _Plan, shares: Float[Array, "N k"]) -> Float[Array, "N C"]:
    """Each token's weighted sum over its slots, in float32."""
    rows = by_slot.reshape(-1, by_slot.shape[-1])[plan.slots]
    return (rows * shares.astype(jnp.float32)[..., None]).sum(1)


_routed = define_op(_forward, _backward)
