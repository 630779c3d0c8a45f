"""Runs each token through the experts chosen for it."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from brojax.ops._grouped._products import Products
from brojax.ops._grouped._slots import Slots
from brojax.ops._vjp import define_op, widen
from brojax.sharding import per_shard


def routed_experts(
    x: Float[Array, "*batch C"],
    chosen: Int[Array, "*batch k"],
    shares: Float[Array, "*batch k"],
    gate_up: Float[Array, "E C 2*I"],
    down: Float[Array, "E I C"],
) -> Float[Array, "*batch C"]:
    """`Σⱼ shares[j]·swiglu(x @ gate_up[e]) @ down[e]` with `e = chosen[j]`, in the dtype of x.

    The backward saves the operands and the first product.
    """
    if x.size == 0:
        return x

    def local(x: Array, chosen: Array, shares: Array, *weights: Array) -> Array:
        tokens = (a.reshape(-1, a.shape[-1]) for a in (x, chosen, shares))
        products = Products.settle("experts", None, x, down, chosen.size)
        return _routed(*tokens, *weights, products=products).reshape(x.shape)

    # Each device sorts its own tokens: sorting them all together would gather the batch.
    batch = "b" if x.ndim > 1 else ""
    axes = (batch, batch, batch, "", "")
    return per_shard(local, x, chosen, shares, gate_up, down, axes=axes, result_axes=batch)


def _forward(*operands: Array, products: Products) -> tuple[Array, tuple]:
    y, *kept = _run(*operands, products=products)
    return y, (*operands, *kept)  # Returned through jit, the weights would be copied.


@functools.partial(jax.jit, static_argnames="products")
def _run(
    x: Array, chosen: Array, shares: Array, gate_up: Array, down: Array, *, products: Products
) -> tuple[Array, Slots, Array]:
    slots = products.slots(chosen, len(down))
    projected = products.multiply(slots.spread(x), gate_up, slots)
    gate, up = jnp.split(widen(projected), 2, -1)
    outputs = products.multiply((jax.nn.silu(gate) * up).astype(x.dtype), down, slots)
    y = (slots.collect(outputs) * widen(shares)[..., None]).sum(1)
    return y.astype(x.dtype), slots, projected


@functools.partial(jax.jit, static_argnames="products")
def _backward(saved: tuple, g: Array, *, products: Products) -> tuple[Array | None, ...]:
    x, _, shares, gate_up, down, slots, projected = saved
    doutput, share = slots.spread(g), widen(slots.spread(shares.reshape(-1, 1)))
    gate, up = jnp.split(widen(projected), 2, -1)
    sigmoid = jax.nn.sigmoid(gate)
    hidden = gate * sigmoid * up
    # The share scales the hidden layer here, so its gradient needs no expert's output.
    dscaled = widen(products.multiply(doutput, down, slots, transposed=True))
    dhidden = share * dscaled
    dgate = dhidden * up * sigmoid * (1 + gate * (1 - sigmoid))
    dprojected = jnp.concatenate([dgate, dhidden * gate * sigmoid], -1).astype(x.dtype)
    return (
        widen(slots.collect(products.multiply(dprojected, gate_up, slots, transposed=True))).sum(1),
        None,
        slots.collect((dscaled * hidden).sum(-1, keepdims=True))[..., 0],
        products.gradient(slots.spread(x), dprojected, slots, gate_up),
        products.gradient((share * hidden).astype(x.dtype), doutput, slots, down),
    )


_routed = define_op(_forward, _backward)
