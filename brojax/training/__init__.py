"""The train step and loop, and the run folder."""

from brojax.training._loop import train

__all__ = ["train"]
