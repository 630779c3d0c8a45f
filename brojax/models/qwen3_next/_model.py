"""A hybrid without a vision tower."""

from brojax.models._settings import Settings
from brojax.models.decoder import (
    BareDecoder,
    DecoderConfig,
    DecoderModel,
    SequenceClassifier,
    TextModel,
)
from brojax.models.qwen3_next._config import HybridConfig


class _Hybrid(DecoderModel):
    """Qwen3-Next, or the decoder of Qwen3.5 saved alone."""

    config: HybridConfig

    @classmethod
    def _read_config(cls, settings: Settings) -> DecoderConfig:
        return HybridConfig.read(settings, settings.values["model_type"])

    @property
    def renames(self) -> tuple[dict[str, str], ...]:
        # A decoder that was taken out of a Qwen3.5 may keep the names that it had there.
        return {}, {"model.": "model.language_model."}


class BareHybrid(BareDecoder, _Hybrid):
    """A hybrid without a head."""


class HybridClassifier(SequenceClassifier, _Hybrid):
    """A hybrid that scores whole sequences."""


class HybridLanguageModel(_Hybrid, TextModel):
    """A hybrid that predicts the next token."""

    _bare, _classifier = BareHybrid, HybridClassifier
