"""The train step and loop, evaluation, and the run folder."""

from brojax.training._dpo import dpo_loss
from brojax.training._grpo import grpo
from brojax.training._loop import train
from brojax.training._objective import evaluate
from brojax.training._restore import restore

__all__ = ["dpo_loss", "evaluate", "grpo", "restore", "train"]
