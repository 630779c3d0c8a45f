"""The layer of a hybrid, for models of one's own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from brojax import nn
from brojax.models.decoder._block import MLP, Context, DecoderBlock, Mixer
from brojax.models.decoder._rotary import RotaryConfig
from brojax.nn._delta_net import DeltaNetCache
from brojax.nn._experts import ExpertLoad
from brojax.ops._checks import Checks, as_mask
from brojax.ops._rotary import frequencies

BlockCache = nn.KVCache | DeltaNetCache


class Qwen3NextBlock(DecoderBlock):
    """A delta net or gated attention, then an MLP or experts, each after a zero-centred norm.

    Args:
        hidden_features: the hidden width of the MLP, or of each expert.
        full_attention: mix the tokens with causal attention, and not with `nn.GatedDeltaNet`.
        num_heads, num_key_heads, head_dim: of either mixer.
        rotary_dim, rope_theta, attention_bias: for attention. The first `rotary_dim` channels of
            each head turn with the position, by default a quarter of them.
        value_head_dim, conv_size, fused_projections: for `nn.GatedDeltaNet`.
        num_experts, top_k, renormalize, shared_features: for `nn.MixtureOfExperts`. Without
            `num_experts` the MLP is dense.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        num_heads: int,
        num_key_heads: int | None = None,
        head_dim: int | None = None,
        full_attention: bool = False,
        rotary_dim: int | None = None,
        rope_theta: float = 1e7,
        attention_bias: bool = False,
        value_head_dim: int | None = None,
        conv_size: int = 4,
        fused_projections: bool = False,
        num_experts: int | None = None,
        top_k: int = 2,
        renormalize: bool = True,
        shared_features: int | None = None,
        epsilon: float = 1e-6,
        kernel_init: Initializer = jax.nn.initializers.normal(0.02),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        norm: Callable[[int], nn.RMSNorm] = functools.partial(
            nn.RMSNorm, epsilon=epsilon, zero_centered=True, **options
        )
        options["kernel_init"] = kernel_init
        mixer: Mixer
        mlp: MLP
        if full_attention:
            mixer = nn.SelfAttention(
                features,
                num_heads=num_heads,
                num_kv_heads=num_key_heads,
                head_dim=head_dim,
                causal=True,
                use_bias=attention_bias,
                qk_norm=norm,
                gated=True,
                **options,
            )
            self._rotary = _plain_rotary(mixer.head_dim, rotary_dim, rope_theta)
        else:
            mixer = nn.GatedDeltaNet(
                features,
                num_heads=num_heads,
                num_key_heads=num_key_heads,
                head_dim=head_dim,
                value_head_dim=value_head_dim,
                conv_size=conv_size,
                fused_projections=fused_projections,
                epsilon=epsilon,
                **options,
            )
        if num_experts is None:
            mlp = nn.GatedMLP(features, hidden_features, **options)
        else:
            mlp = nn.MixtureOfExperts(
                features,
                hidden_features,
                num_experts=num_experts,
                top_k=top_k,
                renormalize=renormalize,
                shared_features=shared_features,
                **options,
            )
        super().__init__(mixer, mlp, functools.partial(norm, features))

    def __call__(
        self,
        x: Float[Array, "B T C"],
        *,
        mask: Bool[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T C"]:
        """`mask` is false at padding, on either side. Each document has an id of its own."""
        return self.with_load(x, mask=mask, segment_ids=segment_ids)[0]

    def with_load(
        self,
        x: Float[Array, "B T C"],
        *,
        mask: Bool[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T C"], ExpertLoad | None]:
        """The block's result, and what `nn.MixtureOfExperts.balance_loss` takes."""
        Checks("Qwen3NextBlock").floats("x", x, "B T C")
        positions = jnp.arange(x.shape[1])[None, :, None]
        rotary = self._rotary.tables(positions) if self.full_attention else None
        x, _, load = self._apply(x, Context(rotary, as_mask(mask), segment_ids), None)
        return x, load

    def extend(
        self,
        cache: BlockCache,
        x: Float[Array, "B T C"],
        *,
        lengths: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B T C"], BlockCache]:
        """Continue from `cache`. The tokens after a row's first `lengths` are padding."""
        check = Checks("Qwen3NextBlock")
        check.floats("x", x, "B T C")
        check.integers("lengths", lengths, "B")
        steps, rotary = jnp.arange(x.shape[1]), None
        if isinstance(cache, nn.KVCache):
            rotary = self._rotary.tables((cache.lengths[:, None] + steps)[..., None])
        mask = None if lengths is None else steps < lengths[:, None]
        return self._apply(x, Context(rotary, mask), cache)[:2]


def _plain_rotary(head_dim: int, channels: int | None, theta: float) -> RotaryConfig:
    channels = max(head_dim // 8, 1) * 2 if channels is None else channels
    check, fits = Checks("Qwen3NextBlock"), channels % 2 == 0 and 0 < channels <= head_dim
    check.require(fits, "rotary_dim", f"is {channels}", f"to be even, from 2 to {head_dim}")
    check.positive("rope_theta", theta)
    ladder = tuple(frequencies(theta, channels).tolist())
    return RotaryConfig(ladder, magnitude=1.0, context_length=sys.maxsize)
