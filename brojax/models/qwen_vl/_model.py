"""The language model, with the tower's features in place of its image and video tokens."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from brojax import ops
from brojax.models._settings import Settings
from brojax.models.decoder import (
    BareDecoder,
    DecoderConfig,
    DecoderModel,
    Embedded,
    SequenceClassifier,
    TextModel,
)
from brojax.models.qwen_vl._config import QwenVLConfig, read_config
from brojax.models.qwen_vl._inputs import split_media
from brojax.models.qwen_vl._patches import Patches, bucket
from brojax.models.qwen_vl._tower import VisionTower
from brojax.sharding import on_auto_axes


class SeeingDecoder(DecoderModel):
    """A decoder that also sees. `visual` is its vision tower.

    Beside the text, `prepare` takes `pixel_values` and `image_grid_thw`, and for video
    `pixel_values_videos`, `video_grid_thw` and `second_per_grid_ts`, all as in transformers.
    """

    config: QwenVLConfig
    _block_lists = ("model.layers.", "visual.blocks.")
    _encoder_and_rest = ("visual", "model")

    def __init__(
        self, config: QwenVLConfig, *, dtype: DTypeLike, param_dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.visual = VisionTower(config.vision, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

    def _embed(self, input_ids: Int[Array, "B T"], **inputs: Any) -> Embedded:
        text = super()._embed(input_ids)
        if not inputs:
            return text
        if unknown := [name for name in inputs if not name.startswith("_")]:
            raise TypeError(f"the model got {unknown[0]}; pass it what model.prepare returns")
        patches = Patches(*(inputs[f"_{name}"] for name in Patches._fields))
        cells = inputs["_cells"]
        seen, *inner = on_auto_axes(_features_by_token, self.visual, patches, cells, like=text.x)
        is_visual = cells[..., None] >= 0
        turns_with = np.equal.outer(range(3), self.config.position_axes)[None, None]
        return Embedded(
            jnp.where(is_visual, seen, text.x),
            jnp.where(turns_with, inputs["_positions"][..., None], 0).sum(-2),
            tuple(jnp.where(is_visual, y, 0) for y in inner),
        )

    def _split_batch(self, batch: Any, parts: Callable[[Any], int]) -> Any:
        """`prepare` packs all of a batch's patches together, and each device needs its own."""
        is_whole = isinstance(batch, Mapping) and np.ndim(batch.get("_pixels", ())) == 2
        return split_media(batch, parts(batch["_cells"])) if is_whole else batch

    @classmethod
    def _read_config(cls, settings: Settings) -> DecoderConfig:
        return read_config(settings)

    @property
    def renames(self) -> tuple[dict[str, str], ...]:
        """The tower and the decoder lie either side by side, or both under `model`."""
        if older := self.config.model_type in ("qwen2_vl", "qwen2_5_vl"):
            flat = {"merger.norm": "merger.ln_q", "merger.fc1": "merger.mlp.0"}
            flat["merger.fc2"] = "merger.mlp.2"
        else:
            flat = {"fc1": "linear_fc1", "fc2": "linear_fc2"}
        nested = flat | {"visual.": "model.visual.", "model.": "model.language_model."}
        return (flat, nested) if older else (nested, flat)

    def _module_names(self) -> tuple[Any, ...]:
        """However its checkpoint lies, transformers has the tower under `model` once loaded."""
        return tuple(sorted(self.renames, key=lambda way: "visual." not in way))


class BareQwenVL(BareDecoder, SeeingDecoder):
    """A decoder that also sees, without a head."""


class QwenVLClassifier(SequenceClassifier, SeeingDecoder):
    """A classifier that also sees."""


class QwenVL(SeeingDecoder, TextModel):
    """A language model that also sees."""

    _bare, _classifier = BareQwenVL, QwenVLClassifier
    _per_token = ("_cells", "_positions")

    def _span(self, real: Bool[Array, "B T"], inputs: dict[str, Any]) -> Int[Array, " B"]:
        if "_positions" not in inputs:
            return super()._span(real, inputs)
        return jnp.where(real[..., None], inputs["_positions"] + 1, 0).max((1, 2))

    def _prompt_pieces(self, batch: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """A prompt with images stays whole, so that the tower runs once. Its text is padded."""
        if "_cells" not in batch:
            if unprepared := batch.keys() - {"input_ids", "attention_mask"}:
                raise TypeError(
                    f"generate got {min(unprepared)}; pass it what model.prepare returns"
                )
            yield from super()._prompt_pieces(batch)
            return
        length = batch["input_ids"].shape[1]
        width = bucket(length, doubling_up_to=512, least=64)
        piece = {"attention_mask": np.ones_like(batch["input_ids"])} | batch
        for name in ("input_ids", "attention_mask", "_positions", "_cells"):
            padding = [(0, 0), (0, width - length), (0, 0)][: piece[name].ndim]
            piece[name] = np.pad(piece[name], padding)
        yield piece


def _features_by_token(
    tower: VisionTower, patches: Patches, cells: Int[Array, "B T"]
) -> list[Float[Array, "B T C"]]:
    *parts, _, _ = patches.pixels.shape
    look_up = jax.vmap(ops.embedding) if parts else ops.embedding
    own = jnp.maximum(cells, 0).reshape(*parts, -1)
    return [look_up(features, own).reshape(*cells.shape, -1) for features in tower(patches)]
