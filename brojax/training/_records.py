"""The fields of a step's record."""

import math
from collections.abc import Mapping
from typing import Any

Record = dict[str, Any]

HELD_OUT = "eval_"  # Before the name of the loss or of a metric.
_RATES = "learning_rate", "tokens_per_second", "examples_per_second"


def is_metric(name: str) -> bool:
    """Whether a field of this name can only have come from the loss function's dict."""
    return not (name in ("step", "loss", "grad_norm", "skipped", *_RATES) or is_held_out(name))


def is_held_out(name: str) -> bool:
    return name.startswith(HELD_OUT)


def as_fields(measured: Mapping[str, float], prefix: str = "") -> Record:
    """JSON has no NaN."""
    return {prefix + name: x if math.isfinite(x) else None for name, x in measured.items()}


def numbers_in(record: Record) -> dict[str, float]:
    """Without the step, and without any text that someone has added to the file."""
    return {name: x for name, x in record.items() if name != "step" and isinstance(x, float | int)}
