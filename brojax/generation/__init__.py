"""Continuing prompts with a language model."""

from brojax.generation._choosing import sampling_settings
from brojax.generation._generate import Generated, generate

__all__ = ["Generated", "generate", "sampling_settings"]
