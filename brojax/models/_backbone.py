"""What any model that reads tokens shares, whatever its head is."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from brojax.models._pretrained import Pretrained
from brojax.models._token_ids import prepare_text
from brojax.ops._checks import Checks, as_mask


class Sequences(NamedTuple):
    """Where the tokens of a call stand. With a cache, any padding is on the right."""

    positions: Int[Array, "#B T"]  # From 0 in each document, and on from what a cache holds.
    mask: Bool[Array, "B T"] | None = None  # False for padding.
    segment_ids: Int[Array, "B T"] | None = None  # A token sees only those with its own id.

    @property
    def lengths(self) -> Int[Array, " B"] | None:
        """The real tokens in each row, as `SelfAttention.extend` takes them."""
        return None if self.mask is None else self.mask.sum(1, dtype="int32")


class Backbone(Pretrained):
    """Tokens to hidden states. A subclass gives `forward` and `get_input_embeddings`."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config:
        """The keys of config.json that brojax itself reads. Subclass it to add the model's own."""

        vocab_size: int
        tie_word_embeddings: bool = True
        pad_token_id: int | None = None
        eos_token_id: tuple[int, ...] = ()

        @property
        def context_length(self) -> int:
            """The most tokens in one sequence."""
            raise NotImplementedError(f"{type(self).__qualname__} needs a context_length property")

        # A dataset holds these, and so need not keep the weights alive.
        def _prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
            return prepare_text(arrays, self.vocab_size, self.pad_token_id, pad_to)

        def _split_media(self, batch: dict[str, Any], parts: int, most: int) -> dict[str, Any]:
            """Give each part of one host's rows its own images, in room for `most` tokens."""
            return batch

    def forward(
        self, input_ids: Int[Array, "B T"], sequences: Sequences, caches: Any
    ) -> tuple[Any, ...]:
        """Return the stream after the last norm, [B, T, C], and the new caches.

        `caches` is None, or what `init_layer_caches` or an earlier call made. A third result, such
        as a router's balance loss, is added to the mean loss.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward")

    def get_input_embeddings(self) -> Any:
        """The `Embed` layer of the tokens."""
        raise NotImplementedError(f"{type(self).__name__} needs a method get_input_embeddings")

    def prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
        """Check a tokenizer's arrays on the host, and pad them on the right if asked.

        It takes `input_ids` [B, T] and, of the same shape, `attention_mask`, `labels` and
        `segment_ids`. Each run of equal segment ids is a document of its own.
        """
        return self.config._prepare(pad_to=pad_to, **arrays)

    def hidden_states(
        self, input_ids: Int[Array, "B T"], *, labels: Any = None, **batch: Any
    ) -> Float[Array, "B T C"]:
        """Each token's vector after the last norm. `labels` play no part in them."""
        return self._run(input_ids, **batch)[0]

    def _check_built(self) -> None:
        super()._check_built()
        if not isinstance(self.config, Backbone.Config):
            raise TypeError(f"{type(self).__name__}.Config needs to subclass LanguageModel.Config")

    def _run(
        self, input_ids: Array, attention_mask: Any = None, segment_ids: Any = None, **inputs: Any
    ) -> tuple[Float[Array, "B T C"], Any]:
        """The hidden states, and what the model adds to its mean loss."""
        Checks(type(self).__name__).integers("input_ids", input_ids, "B T")
        mask, slots = as_mask(attention_mask), jnp.arange(input_ids.shape[1])[None]
        starts = 0 if mask is None else mask.argmax(1, keepdims=True)
        if segment_ids is not None:
            # A document's start names it: an id that comes back is another document.
            is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
            segment_ids = lax.cummax(jnp.where(is_first, slots, 0), axis=1)
            starts = jnp.maximum(starts, segment_ids)
        sequences = self._sequences(jnp.maximum(slots - starts, 0), mask, segment_ids)
        x, _, *penalties = self.forward(input_ids, sequences, None, **inputs)
        return x, sum(penalties)

    def _sequences(self, positions: Array, mask: Any, segment_ids: Any = None) -> Sequences:
        if mask is not None:  # Padding may reach past the end of a table of positions.
            last = min(self.config.context_length, 2**31) - 1
            positions -= ~mask * jnp.maximum(positions - last, 0)
        return Sequences(positions, mask, segment_ids)
