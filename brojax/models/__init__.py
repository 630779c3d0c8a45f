"""The pretrained model families, and the blocks that they are built from."""

from brojax.models.qwen3_next import Qwen3NextBlock
from brojax.models.qwen_vl import QwenVLVisionBlock
from brojax.models.sam import SamBlock

__all__ = ["Qwen3NextBlock", "QwenVLVisionBlock", "SamBlock"]
