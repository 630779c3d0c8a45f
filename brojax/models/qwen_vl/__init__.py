"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: one vision tower in front of the one decoder."""

from brojax.models.qwen_vl._block import QwenVLVisionBlock
from brojax.models.qwen_vl._model import QwenVL

__all__ = ["QwenVL", "QwenVLVisionBlock"]
