"""The train step and loop, and the run folder."""

from brojax.training._loop import train
from brojax.training._objective import evaluate

__all__ = ["evaluate", "train"]
