"""The train step and loop, and the run folder."""

from brojax.training._loop import train
from brojax.training._sam import sam_job

__all__ = ["sam_job", "train"]
