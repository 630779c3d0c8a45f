"""The train step and loop, LoRA and int8."""

from brojax.training._loop import train
from brojax.training._lora import add_lora, merge_lora
from brojax.training._peft import load_lora, save_lora
from brojax.training._quantize import quantize
from brojax.training._sam import sam_job

__all__ = ["add_lora", "load_lora", "merge_lora", "quantize", "sam_job", "save_lora", "train"]
