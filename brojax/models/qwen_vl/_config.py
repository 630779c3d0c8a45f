"""A decoder's settings, with those of the tower and of the positions that images take."""

import dataclasses
from typing import Any

import numpy as np

from brojax.models._settings import Settings
from brojax.models.decoder import DecoderConfig
from brojax.models.decoder._rotary import rope_settings
from brojax.models.qwen3_next import HybridConfig
from brojax.models.qwen_vl._inputs import ARRAY_NAMES, prepare_media, read_media, split_media
from brojax.models.qwen_vl._vision_config import VisionConfig

MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")

# What an omitted key means, where that differs from the decoder's own family.
_QWEN2_TEXT = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
    "eos_token_id": 151645,
}
_QWEN3_TEXT = {"max_position_embeddings": 128000, "rope_theta": 5e5}


@dataclasses.dataclass(frozen=True, kw_only=True)
class QwenVLConfig(DecoderConfig):
    model_type: str
    vision: VisionConfig
    image_token_id: int
    video_token_id: int
    # For each rotary pair, whether it turns with the time (0), the row (1) or the column (2).
    position_axes: tuple[int, ...] = dataclasses.field(repr=False)

    def prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
        names = (*ARRAY_NAMES["image"], *ARRAY_NAMES["video"], "second_per_grid_ts")
        visual = {name: value for name in names if (value := arrays.pop(name, None)) is not None}
        arrays.pop("mm_token_type_ids", None)  # The ids say the same.
        text = super().prepare(pad_to=pad_to, **arrays)
        media = self._with_media(text, visual)
        return media if (media["_cells"] >= 0).any() else text

    def _split_media(self, batch: dict[str, Any], parts: int, most_cells: int) -> dict[str, Any]:
        """For one host's rows, which may have no image although another host's have."""
        batch = batch if "_cells" in batch else self._with_media(batch, {})
        return split_media(batch, parts, most_cells)

    def _with_media(self, text: dict[str, Any], visual: dict[str, Any]) -> dict[str, np.ndarray]:
        media = [
            read_media("image", self.image_token_id, visual, self.vision),
            read_media("video", self.video_token_id, visual, self.vision),
        ]
        return text | prepare_media(text, media, self.vision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _HybridVLConfig(QwenVLConfig, HybridConfig):
    """Qwen3.5."""


def read_config(settings: Settings) -> QwenVLConfig:
    model_type = settings.values["model_type"]
    text = _text_settings(settings)
    cls: type[QwenVLConfig] = QwenVLConfig
    if model_type in ("qwen2_vl", "qwen2_5_vl"):
        decoder = DecoderConfig.read(text, "qwen2", _QWEN2_TEXT)
        axes, token_id = _chunked_axes(text, decoder, (16, 24, 24)), 151655
    elif model_type == "qwen3_vl":
        decoder = DecoderConfig.read(text, "qwen3", _QWEN3_TEXT)
        axes, token_id = _interleaved_axes(text, decoder, (24, 20, 20)), 151655
    else:
        cls, decoder = _HybridVLConfig, HybridConfig.read(text, f"{model_type}_text")
        axes, token_id = _interleaved_axes(text, decoder, (11, 11, 10)), 248056
    return cls(
        **vars(decoder),
        model_type=model_type,
        vision=VisionConfig.read(
            settings.section("vision_config"), model_type, decoder.hidden_size
        ),
        image_token_id=settings.integer("image_token_id", token_id),
        video_token_id=settings.integer("video_token_id", token_id + 1),
        position_axes=axes,
    )


def _text_settings(settings: Settings) -> Settings:
    """The decoder's keys, which older configs have at the top level."""
    text = settings.section("text_config")
    if not text.values:
        return settings
    values = dict(text.values)
    values["tie_word_embeddings"] = any(s.flag("tie_word_embeddings") for s in (settings, text))
    if eos_ids := settings.integers("eos_token_id", ()):
        values["eos_token_id"] = text.integers("eos_token_id", eos_ids)
    return Settings(values, text.path)


def _sections(rope: Settings, default: tuple[int, ...]) -> tuple[int, ...]:
    sections = rope.integers("mrope_section", default)
    if len(sections) != 3 or min(sections) < 0:
        rope.refuse("mrope_section", "three counts, for time, rows and columns")
    return sections


def _chunked_axes(
    text: Settings, decoder: DecoderConfig, default: tuple[int, ...]
) -> tuple[int, ...]:
    rope, pairs = rope_settings(text), len(decoder.rotary.frequencies)
    sections = _sections(rope, default)
    if sum(sections) != pairs:
        rope.refuse("mrope_section", f"counts that add up to a head's {pairs} rotary pairs")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def _interleaved_axes(
    text: Settings, decoder: DecoderConfig, default: tuple[int, ...]
) -> tuple[int, ...]:
    """Deal the pairs out in turn. Time takes those of an axis that has had its share."""
    sections = _sections(rope_settings(text), default)
    pairs = range(len(decoder.rotary.frequencies))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
