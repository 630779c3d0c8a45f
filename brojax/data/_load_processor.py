"""Finds the processor for a checkpoint."""

from brojax.checkpoint._folder import Source, locate
from brojax.data._processor import TextProcessor


def load_processor(source: Source, *, revision: str | None = None) -> TextProcessor:
    """Load the tokenizer and chat template of a Hugging Face folder or hub id."""
    return TextProcessor(locate(source, revision, weights=False))
