"""Segment Anything: an image encoder, a prompt encoder and a small mask decoder."""

from brojax.models.sam._encoder import SamBlock
from brojax.models.sam._model import Sam

__all__ = ["Sam", "SamBlock"]
