"""The train step and loop."""

from brojax.training._loop import train

__all__ = ["train"]
