from .qwen3_next import Qwen3NextBlock as Qwen3NextBlock
from .qwen_vl import QwenVLVisionBlock as QwenVLVisionBlock
from .sam import SamBlock as SamBlock
