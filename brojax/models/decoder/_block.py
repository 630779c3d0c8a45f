"""One layer of the decoder: a token mixer, then an MLP, each on a normalised residual stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from brojax import nn
from brojax.nn._attention import Rotary


class Context(NamedTuple):
    """What all layers share. With a cache, any padding is on the right, and nothing is packed."""

    rotary: Rotary | None = None
    mask: Bool[Array, "B T"] | None = None
    segment_ids: Int[Array, "B T"] | None = None

    @property
    def lengths(self) -> Int[Array, " B"] | None:
        return None if self.mask is None else self.mask.sum(1, dtype="int32")


class DecoderBlock(nnx.Module):
    """A block with another mixer or MLP overrides `init_cache`, `_mix` and `_feed_forward`."""

    def __init__(
        self, self_attn: nn.SelfAttention, mlp: Any, build_norm: Callable[[], nn.RMSNorm]
    ) -> None:
        self.input_layernorm = build_norm()
        self.self_attn = self_attn
        self.post_attention_layernorm = build_norm()
        self.mlp = mlp

    def init_cache(self, batch_size: int, max_length: int) -> Any:
        return self.self_attn.init_cache(batch_size, max_length)

    def _apply(
        self, x: Float[Array, "B T C"], context: Context, cache: Any
    ) -> tuple[Float[Array, "B T C"], Any, Any]:
        """Return the new stream, the new cache, and statistics for the auxiliary loss."""
        mixed, cache = self._mix(self.input_layernorm(x), context, cache)
        x = x + mixed
        fed, statistics = self._feed_forward(self.post_attention_layernorm(x), context)
        return x + fed, cache, statistics

    def _mix(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any]:
        rotary, mask, segment_ids = context
        if cache is None:
            return self.self_attn(x, rotary=rotary, key_mask=mask, segment_ids=segment_ids), None
        return self.self_attn.extend(cache, x, rotary=rotary, lengths=context.lengths)

    def _feed_forward(self, x: Array, context: Context) -> tuple[Array, Any]:
        return self.mlp(x), None
