"""Qwen3-Next and Qwen3.5: the decoder with delta nets between its attention layers."""

from brojax.models.qwen3_next._block import Qwen3NextBlock
from brojax.models.qwen3_next._config import HybridConfig
from brojax.models.qwen3_next._model import HybridLanguageModel

__all__ = ["HybridConfig", "HybridLanguageModel", "Qwen3NextBlock"]
