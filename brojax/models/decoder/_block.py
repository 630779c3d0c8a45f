"""One layer of the decoder: a token mixer, then an MLP, each on a normalised residual stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from brojax import nn
from brojax.nn._attention import Rotary
from brojax.nn._experts import ExpertLoad

Mixer = nn.SelfAttention | nn.GatedDeltaNet
MLP = Callable[[Array], Array]


class Context(NamedTuple):
    """What all layers share. With a cache, any padding is on the right, and nothing is packed."""

    rotary: Rotary | None = None
    mask: Bool[Array, "B T"] | None = None
    segment_ids: Int[Array, "B T"] | None = None

    @property
    def lengths(self) -> Int[Array, " B"] | None:
        return None if self.mask is None else self.mask.sum(1, dtype="int32")


class DecoderBlock(nnx.Module):
    """Any mixer with any MLP. Blocks of equal parts have one structure, and so share one trace.

    Args:
        build_norm: makes the norm in front of each of the two.
        rotates: whether attention turns its queries and keys by their positions.
    """

    def __init__(
        self, mixer: Mixer, mlp: MLP, build_norm: Callable[[], Any], *, rotates: bool = True
    ) -> None:
        self.full_attention, self.rotates = not isinstance(mixer, nn.GatedDeltaNet), rotates
        self.input_layernorm = build_norm()
        if isinstance(mixer, nn.GatedDeltaNet):  # Checkpoints name the mixer after its kind.
            self.linear_attn = mixer
        else:
            self.self_attn = mixer
        self.post_attention_layernorm = build_norm()
        self.mlp = mlp

    def init_cache(self, batch_size: int, max_length: int) -> Any:
        mixer = self.self_attn if self.full_attention else self.linear_attn
        return mixer.init_cache(batch_size, max_length)

    def _apply(
        self, x: Float[Array, "B T C"], context: Context, cache: Any
    ) -> tuple[Float[Array, "B T C"], Any, ExpertLoad | None]:
        """Return the new stream, the new cache, and the load on any experts."""
        mix = self._attend if self.full_attention else self._recur
        mixed, cache = mix(self.input_layernorm(x), context, cache)
        x = x + mixed
        fed, load = self._feed_forward(self.post_attention_layernorm(x), context)
        return x + fed, cache, load

    def _attend(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any]:
        rotary, mask, segment_ids = context if self.rotates else context._replace(rotary=None)
        if cache is None:
            return self.self_attn(x, rotary=rotary, key_mask=mask, segment_ids=segment_ids), None
        return self.self_attn.extend(cache, x, rotary=rotary, lengths=context.lengths)

    def _recur(self, x: Array, context: Context, cache: Any) -> tuple[Array, Any]:
        if cache is None:
            return self.linear_attn(x, mask=context.mask, segment_ids=context.segment_ids), None
        return self.linear_attn.extend(cache, x, lengths=context.lengths)

    def _feed_forward(self, x: Array, context: Context) -> tuple[Array, ExpertLoad | None]:
        if isinstance(self.mlp, nn.MixtureOfExperts):
            return self.mlp.with_load(x, mask=context.mask)
        return self.mlp(x), None
