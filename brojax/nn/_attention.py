"""Self- and cross-attention layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from brojax import ops
from brojax._target import target
from brojax.nn._cache import KVCache
from brojax.nn._linear import Linear
from brojax.ops._checks import Checks

# Cosines and sines. Channel i of each head pairs with channel i + pairs.
Rotary = tuple[Float[Array, "#B T pairs"], Float[Array, "#B T pairs"]]


class SelfAttention(nnx.Module):
    """Multi-head attention of a sequence over itself, in one pass or through a cache.

    Args:
        num_kv_heads: fewer than `num_heads` for grouped-query attention.
        head_dim: `features // num_heads` by default.
        causal, window: as in `ops.attention`.
        use_bias: for the query, key and value projections.
        use_output_bias: for the output projection; `use_bias` by default.
        qk_norm: `qk_norm(head_dim)` builds a layer that normalises each query head, and another
            for each key head, before the rotation.
        gated: the query projection also makes a gate, whose sigmoid scales the heads' results.
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = False,
        window: int | None = None,
        use_bias: bool = True,
        use_output_bias: bool | None = None,
        qk_norm: Callable[[int], Any] | None = None,
        gated: bool = False,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads, self.causal, self.window, self.gated = num_heads, causal, window, gated
        self.num_kv_heads, self.head_dim = _heads(self, features, num_heads, num_kv_heads, head_dim)
        self.dtype = dtype
        linear = functools.partial(
            Linear, kernel_init=kernel_init, dtype=dtype, param_dtype=param_dtype, rngs=rngs
        )
        width, kv_width = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        use_output_bias = use_bias if use_output_bias is None else use_output_bias
        self.q_proj = linear(features, 2 * width if gated else width, use_bias=use_bias)
        self.k_proj = linear(features, kv_width, use_bias=use_bias)
        self.v_proj = linear(features, kv_width, use_bias=use_bias)
        self.o_proj = linear(width, features, use_bias=use_output_bias)
        _name_axes(self)
        self.q_norm = nnx.data(qk_norm and qk_norm(self.head_dim))
        self.k_norm = nnx.data(qk_norm and qk_norm(self.head_dim))

    @jax.named_scope("self_attention")
    def __call__(
        self,
        x: Float[Array, "B T C"],
        *,
        rotary: Rotary | None = None,
        key_mask: Bool[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T C"]:
        q, k, v, gate = self._project(x, rotary)
        heads = ops.attention(
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            key_mask=key_mask,
            segment_ids=segment_ids,
        )
        return self._combine(heads, gate)

    def init_cache(self, batch_size: int, max_length: int) -> KVCache:
        """An empty cache of at least `max_length` slots, in `dtype` or else in float32."""
        if target().platform == "gpu":  # The kernel would pad it, by a copy, on every step.
            max_length += -max_length % 8
        shape = (batch_size, max_length, self.num_kv_heads, self.head_dim)
        k, v = (jnp.zeros(shape, self.dtype or jnp.float32) for _ in "kv")
        return KVCache(k, v, jnp.zeros(batch_size, jnp.int32))

    @jax.named_scope("self_attention")
    def extend(
        self,
        cache: KVCache,
        x: Float[Array, "B T C"],
        *,
        rotary: Rotary | None = None,
        lengths: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B T C"], KVCache]:
        """Attend from new tokens to the cached ones and to each other, and cache them.

        Only the first `lengths` tokens of each row are kept; the others are padding. The cache
        needs T free slots. Under `jit`, a row that lacks them gives NaN.
        """
        if not self.causal:
            raise ValueError("SelfAttention: extend needs a layer built with causal=True")
        q, k, v, gate = self._project(x, rotary)
        q, k, v = (a.astype(cache.k.dtype) for a in (q, k, v))
        k, v = ops.kv_cache_append(cache.k, cache.v, k, v, cache.lengths)
        written = cache.lengths + x.shape[1]
        heads = ops.decode_attention(q, k, v, written, window=self.window)
        heads = jnp.where(written[:, None, None, None] <= k.shape[1], heads, jnp.nan)
        kept = written if lengths is None else cache.lengths + lengths
        return self._combine(heads.astype(x.dtype), gate), KVCache(k, v, kept)

    def _project(self, x: Array, rotary: Rotary | None) -> tuple[Array, Array, Array, Array | None]:
        q, gate = _split_heads(self.q_proj(x), self.num_heads), None
        k = _split_heads(self.k_proj(x), self.num_kv_heads)
        v = _split_heads(self.v_proj(x), self.num_kv_heads)
        if self.gated:
            q, gate = jnp.split(q, 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = (ops.rope_apply(a, *rotary, pairing="half") for a in (q, k))
        return q, k, v, gate

    def _combine(self, heads: Array, gate: Array | None) -> Array:
        return self.o_proj(_join_heads(heads if gate is None else heads * ops.sigmoid(gate)))


class CrossAttention(nnx.Module):
    """Multi-head attention of a sequence over a context, which may have another width."""

    def __init__(
        self,
        features: int,
        context_features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads, self.head_dim = _heads(self, features, num_heads, num_kv_heads, head_dim)
        linear = functools.partial(
            Linear,
            use_bias=use_bias,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.q_proj = linear(features, num_heads * self.head_dim)
        self.k_proj = linear(context_features, self.num_kv_heads * self.head_dim)
        self.v_proj = linear(context_features, self.num_kv_heads * self.head_dim)
        self.o_proj = linear(num_heads * self.head_dim, features)
        _name_axes(self)

    @jax.named_scope("cross_attention")
    def __call__(
        self,
        x: Float[Array, "B T C"],
        context: Float[Array, "B S context"] | KVCache,
        *,
        key_mask: Bool[Array, "B S"] | None = None,
    ) -> Float[Array, "B T C"]:
        k, v, _ = context if isinstance(context, KVCache) else self.init_cache(context)
        q = _split_heads(self.q_proj(x), self.num_heads)
        heads = ops.attention(q, k.astype(q.dtype), v.astype(q.dtype), key_mask=key_mask)
        return self.o_proj(_join_heads(heads))

    def init_cache(self, context: Float[Array, "B S context"]) -> KVCache:
        """Project a context once. The result stands in for it in any number of calls."""
        k, v = (_split_heads(p(context), self.num_kv_heads) for p in (self.k_proj, self.v_proj))
        return KVCache(k, v, jnp.full(k.shape[0], k.shape[1], jnp.int32))


def _heads(
    layer: nnx.Module, features: int, num_heads: int, num_kv_heads: int | None, head_dim: int | None
) -> tuple[int, int]:
    """The number of key heads and the head size, with their defaults filled in."""
    check = Checks(type(layer).__name__)
    check.positive("num_heads", num_heads)
    check.positive("num_kv_heads", num_kv_heads)
    check.positive("head_dim", head_dim)
    num_kv_heads = num_kv_heads or num_heads
    needs = f"to divide num_heads, {num_heads}"
    check.require(num_heads % num_kv_heads == 0, "num_kv_heads", f"is {num_kv_heads}", needs)
    needs = f"to divide features, {features}, unless head_dim is given"
    check.require(head_dim or features % num_heads == 0, "num_heads", f"is {num_heads}", needs)
    return num_kv_heads, head_dim or features // num_heads


def _name_axes(layer: "SelfAttention | CrossAttention") -> None:
    for projection in layer.q_proj, layer.k_proj, layer.v_proj:
        projection._named("features", "heads")
    layer.o_proj._named("heads", "features")


def _split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def _join_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
