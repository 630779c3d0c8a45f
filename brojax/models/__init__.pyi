from ._blocks import run_block as run_block
from ._language_model import LanguageModel as LanguageModel
from ._pretrained import Pretrained as Pretrained
from .qwen3_next import Qwen3NextBlock as Qwen3NextBlock
from .qwen_vl import QwenVLVisionBlock as QwenVLVisionBlock
from .sam import SamBlock as SamBlock
