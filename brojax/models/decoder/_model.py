"""The decoder as a backbone, and with its language head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from brojax import nn
from brojax.models._backbone import Backbone, Sequences
from brojax.models._blocks import run_block
from brojax.models._language_model import LanguageModel
from brojax.models._settings import Settings
from brojax.models.decoder._block import Context
from brojax.models.decoder._config import DecoderConfig


class Embedded(NamedTuple):
    """The decoder's input. Every array has one entry for each token."""

    x: Float[Array, "B T C"]
    # Counted from the start of this call. None numbers the tokens in order.
    positions: Int[Array, "B T #pairs"] | None = None
    additions: tuple[Float[Array, "B T C"], ...] = ()  # Added after the first layers, one each.


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, **options: Any) -> None:
        self.embed_tokens = nn.Embed(
            config.vocab_size, config.hidden_size, embedding_init=config.weight_init, **options
        )
        self.layers = nnx.List(
            [config.build_block(i, **options) for i in range(config.num_hidden_layers)]
        )
        self.norm = config.build_norm(config.hidden_size, **options)

    def __call__(
        self, inputs: Embedded, context: Context, caches: Sequence[Any] | None = None
    ) -> tuple[Float[Array, "B T C"], tuple[Any, ...], tuple[Any, ...]]:
        """Return the normalised stream, each block's new cache and each block's statistics."""
        x, reports, caches = inputs.x, [], caches and _with_one_count(caches)
        for i, block in enumerate(self.layers):
            x, *report = run_block(block._apply, x, context, caches[i] if caches else None)
            reports.append(report)
            if i < len(inputs.additions):
                x = x + inputs.additions[i]
        new_caches, statistics = zip(*reports, strict=True)
        return self.norm(x), new_caches, statistics


def _with_one_count(caches: Sequence[Any]) -> list[Any]:
    """All layers hold the same tokens. If XLA sees that, it works out their bounds only once."""
    counts = [cache.lengths for cache in caches if isinstance(cache, nn.KVCache)]
    return [c._replace(lengths=counts[0]) if isinstance(c, nn.KVCache) else c for c in caches]


class DecoderModel(Backbone):
    """The decoder with no head."""

    config: DecoderConfig
    unused_tensors = ("mtp.*", "*rotary_emb.inv_freq")
    _block_lists: tuple[str, ...] = ("model.layers.",)

    def __init__(
        self, config: DecoderConfig, *, dtype: DTypeLike, param_dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype = config, dtype
        self.model = Decoder(config, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

    def get_input_embeddings(self) -> nn.Embed:
        return self.model.embed_tokens

    def forward(
        self, input_ids: Int[Array, "B T"], sequences: Sequences, caches: Any, **inputs: Any
    ) -> tuple[Any, ...]:
        embedded, positions = self._embed(input_ids, **inputs), sequences.positions[..., None]
        if embedded.positions is not None:
            positions = positions[:, :1] + embedded.positions
        context = Context(
            rotary=self.config.rotary.tables(positions),
            mask=sequences.mask,
            segment_ids=sequences.segment_ids,
        )
        x, new_caches, statistics = self.model(embedded, context, caches)
        return x, new_caches, 0.0 if caches else self.config.auxiliary_loss(statistics)

    def _embed(self, input_ids: Int[Array, "B T"]) -> Embedded:
        """A model with other inputs takes them here, by keyword."""
        x = self.model.embed_tokens(input_ids)
        if (pad_id := self.config.pad_token_id) is not None:
            # As in transformers, looking up the padding token does not train it.
            is_pad = input_ids == pad_id % self.config.vocab_size
            x = jnp.where(is_pad[..., None], lax.stop_gradient(x), x)
        return Embedded(x)

    @classmethod
    def _read_config(cls, settings: Settings) -> DecoderConfig:
        return DecoderConfig.read(settings, settings.values["model_type"])


class CausalDecoder(DecoderModel, LanguageModel):
    """The decoder with the head that predicts the next token."""

    def __init__(self, config: DecoderConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.lm_head = nnx.data(None)
        if not config.tie_word_embeddings:
            sizes = config.hidden_size, config.vocab_size
            head = nn.Linear(*sizes, use_bias=False, kernel_init=config.weight_init, **options)
            self.lm_head = head._named("features", "vocabulary")

    def init_layer_caches(self, batch_size: int, max_length: int) -> tuple[Any, ...]:
        return tuple(block.init_cache(batch_size, max_length) for block in self.model.layers)
