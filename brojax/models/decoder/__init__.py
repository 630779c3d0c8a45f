"""The one decoder, which every language model here is a setting of."""

from brojax.models.decoder._block import Context, DecoderBlock
from brojax.models.decoder._classifier import SequenceClassifier
from brojax.models.decoder._config import DecoderConfig
from brojax.models.decoder._heads import BareDecoder, TextModel
from brojax.models.decoder._model import CausalDecoder, DecoderModel, Embedded

__all__ = [
    "BareDecoder",
    "CausalDecoder",
    "Context",
    "DecoderBlock",
    "DecoderConfig",
    "DecoderModel",
    "Embedded",
    "SequenceClassifier",
    "TextModel",
]
