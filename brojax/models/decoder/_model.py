"""The decoder with its output head: logits, loss, and decoding through a cache."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from brojax import nn
from brojax._target import target
from brojax.models._blocks import run_block
from brojax.models._pretrained import Pretrained
from brojax.models._settings import Settings
from brojax.models.decoder._block import Context
from brojax.models.decoder._config import DecoderConfig
from brojax.ops._checks import Checks, as_mask
from brojax.ops._linear_cross_entropy import IGNORED, projected_cross_entropy


class Embedded(NamedTuple):
    """The decoder's input. Every array has one entry for each token."""

    x: Float[Array, "B T C"]
    # Counted from the start of this call. None numbers the tokens in order.
    positions: Int[Array, "B T #pairs"] | None = None
    additions: tuple[Float[Array, "B T C"], ...] = ()  # Added after the first layers, one each.


class Cache(NamedTuple):
    """Padding is never cached, so each row has its own length."""

    layers: tuple[Any, ...]
    next_position: Int[Array, " B"]  # The count of real tokens, unless some shared a position.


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
        x, reports = inputs.x, []
        for i, block in enumerate(self.layers):
            x, *report = run_block(block._apply, x, context, caches[i] if caches else None)
            reports.append(report)
            if i < len(inputs.additions):
                x = x + inputs.additions[i]
        new_caches, statistics = zip(*reports, strict=True)
        return self.norm(x), new_caches, statistics


class LanguageModel(Pretrained):
    """A causal language model. Pass what `prepare` returns to a call, `loss` or `extend`."""

    config: DecoderConfig
    _block_lists: ClassVar[tuple[str, ...]] = ("model.layers.",)

    def __init__(
        self, config: DecoderConfig, *, dtype: DTypeLike, param_dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype = config, dtype
        self.model = Decoder(config, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        tied = config.tie_word_embeddings
        self.lm_head = nnx.data(None if tied else self._build_head(param_dtype, rngs))

    def prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
        """Check a tokenizer's arrays on the host, and pad them on the right if asked.

        It takes `input_ids` [B, T] and, of the same shape, `attention_mask`, `labels` and
        `segment_ids`. Each run of equal segment ids is a document of its own.
        """
        return self.config.prepare(pad_to=pad_to, **arrays)

    def __call__(
        self, input_ids: Int[Array, "B T"], *, labels: Any = None, **batch: Any
    ) -> Float[Array, "B T V"]:
        """The logits of the token after each one. `labels` play no part in them."""
        return self._logits(self._run(input_ids, **batch)[0])

    def loss(
        self, input_ids: Int[Array, "B T"], *, labels: Int[Array, "B T"], **batch: Any
    ) -> Float[Array, ""]:
        """The mean loss of predicting each label from the tokens before it. -100 is skipped."""
        total, count = self._loss_terms(input_ids, labels=labels, **batch)
        return total / jnp.maximum(count, 1)

    def init_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache, with room for `max_length` tokens in each row, padding included."""
        check = Checks("init_cache")
        check.positive("batch_size", batch_size)
        check.positive("max_length", max_length)
        layers = tuple(block.init_cache(batch_size, max_length) for block in self.model.layers)
        return Cache(layers, jnp.zeros(batch_size, jnp.int32))

    def extend(
        self,
        cache: Cache,
        input_ids: Int[Array, "B T"],
        *,
        attention_mask: Int[Array, "B T"] | None = None,
        last_only: bool = False,
        **inputs: Any,
    ) -> tuple[Float[Array, "B T V"], Cache]:
        """Feed more tokens, and return their logits and the new cache.

        `attention_mask` covers the new tokens alone. With `last_only` the logits are [B, 1, V],
        those of each row's last real token. Donate the cache under `jit` to update it in place.
        A cache that is too short raises, or under `jit` gives NaN.
        """
        self._check_extension(cache, input_ids, attention_mask)
        inputs.pop("labels", None)
        if inputs.pop("segment_ids", None) is not None:
            raise ValueError("extend: the batch is packed; it needs one sequence in each row")
        embedded = self._embed(input_ids, **inputs)
        slots = jnp.arange(input_ids.shape[1])
        if attention_mask is None:
            mask = jnp.ones(input_ids.shape, bool)
        else:
            # With the real tokens in front, the next call simply overwrites the padding.
            order = jnp.argsort(~as_mask(attention_mask), axis=1, stable=True)
            embedded, mask = _take_tokens((embedded, as_mask(attention_mask)), order)

        steps = slots[None, :, None] if embedded.positions is None else embedded.positions
        rotary = self.config.rotary.tables(cache.next_position[:, None, None] + steps)
        context = Context(rotary, None if attention_mask is None else mask)
        x, layers, _ = self.model(embedded, context, cache.layers)
        advance = jnp.where(mask[..., None], steps + 1, 0).max((1, 2))

        if last_only:
            x = _take_tokens(x, jnp.maximum(mask.sum(1, keepdims=True) - 1, 0))
        elif attention_mask is not None:
            x = _take_tokens(x, jnp.argsort(order, axis=1))
        return self._logits(x), Cache(layers, cache.next_position + advance)

    def _check_extension(self, cache: Cache, input_ids: Array, attention_mask: Any) -> None:
        check = Checks("extend")
        check.shape("cache", cache.next_position, "B")
        check.integers("input_ids", input_ids, "B T")
        check.shape("attention_mask", attention_mask, "B T")
        for layer in cache.layers:
            if isinstance(layer, nn.KVCache):
                slots, new = layer.k.shape[1], check.sizes["T"]
                needs = f"to hold at most {slots - new} tokens, to fit {new} more in {slots} slots"
                return check.values("cache", layer.lengths, np.int64(slots - new).__ge__, needs)
        return None

    def _embed(self, input_ids: Int[Array, "B T"]) -> Embedded:
        """A model with other inputs takes them here, by keyword."""
        x = self.model.embed_tokens(input_ids)
        if (pad_id := self.config.pad_token_id) is not None:
            # As in transformers, looking up the padding token does not train it.
            is_pad = input_ids == pad_id % self.config.vocab_size
            x = jnp.where(is_pad[..., None], lax.stop_gradient(x), x)
        return Embedded(x)

    def _run(
        self, input_ids: Array, attention_mask: Any = None, segment_ids: Any = None, **inputs: Any
    ) -> tuple[Float[Array, "B T C"], tuple[Any, ...]]:
        Checks(type(self).__name__).integers("input_ids", input_ids, "B T")
        embedded = self._embed(input_ids, **inputs)
        positions = jnp.arange(input_ids.shape[1])[None]
        if segment_ids is not None:
            # A document's start names it: an id that comes back is another document.
            starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=1), positions, 0)
            segment_ids = lax.cummax(starts, axis=1)
            positions = positions - segment_ids
        positions = positions[..., None] if embedded.positions is None else embedded.positions
        context = Context(
            self.config.rotary.tables(positions), as_mask(attention_mask), segment_ids
        )
        x, _, statistics = self.model(embedded, context)
        return x, statistics

    def _logits(self, x: Float[Array, "B T C"]) -> Float[Array, "B T V"]:
        return self.model.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x)

    def _loss_terms(self, input_ids: Array, *, labels: Array, **batch: Any) -> tuple[Array, Array]:
        """The sum of the losses and the number of targets, which is what the trainer takes."""
        x, statistics = self._run(input_ids, **batch)
        targets = labels[:, 1:]
        if (segment_ids := batch.get("segment_ids")) is not None:
            targets = jnp.where(segment_ids[:, 1:] == segment_ids[:, :-1], targets, IGNORED)
        targets = jnp.pad(targets, ((0, 0), (0, 1)), constant_values=IGNORED)
        if self.lm_head is None:
            total = projected_cross_entropy(
                x, self.model.embed_tokens.embedding[...], targets, "vc"
            )
        else:
            total = projected_cross_entropy(x, self.lm_head.kernel[...], targets, "cv")
        count = (targets != IGNORED).sum()
        return total + count * self.config.auxiliary_loss(statistics), count

    def _prompt_pieces(self, batch: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """Cut a prompt into `extend` calls whose shapes do not depend on its length."""
        width = 32 if target().is_cpu else 512
        length = batch["input_ids"].shape[1]
        for start in range(0, length, width):
            piece = {name: array[:, start : start + width] for name, array in batch.items()}
            yield self.prepare(**piece, pad_to=width)

    def _build_head(self, param_dtype: DTypeLike, rngs: nnx.Rngs) -> nn.Linear:
        return nn.Linear(
            self.config.hidden_size,
            self.config.vocab_size,
            use_bias=False,
            kernel_init=self.config.weight_init,
            dtype=self.dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )

    @classmethod
    def _read_config(cls, settings: Settings) -> DecoderConfig:
        return DecoderConfig.read(settings, settings.values["model_type"])

    def _describe(self, config: dict[str, Any]) -> None:
        stated, tied = self._read_config(Settings(config)), self.lm_head is None
        actual = {"vocab_size": self.model.embed_tokens.embedding.shape[0]}
        if tied or not self._origin.untied:
            actual["tie_word_embeddings"] = tied
        text = config.get("text_config") or config
        for key, value in actual.items():
            if value != getattr(stated, key):
                text[key] = value
                if key in config or key == "tie_word_embeddings":
                    config[key] = value

    def _aliases(self) -> dict[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.lm_head is None else {}

    def _untie(self, alias: str) -> None:
        param_dtype = self.model.embed_tokens.embedding.dtype
        self.lm_head = nnx.eval_shape(lambda: self._build_head(param_dtype, nnx.Rngs(0)))

    def _carries(self, name: str) -> bool:
        return name.startswith("mtp.") or name.endswith("rotary_emb.inv_freq")


def _take_tokens(tree: Any, index: Int[Array, "B taken"]) -> Any:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, index), tree)
