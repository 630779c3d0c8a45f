"""The train step and loop, and LoRA."""

from brojax.training._loop import train
from brojax.training._lora import add_lora, merge_lora
from brojax.training._peft import load_lora, save_lora

__all__ = ["add_lora", "load_lora", "merge_lora", "save_lora", "train"]
