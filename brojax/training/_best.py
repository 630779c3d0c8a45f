"""Which step of a run is its best, and when it has stopped getting better.

Both follow from the records alone, so a resumed run decides as an unbroken one would.
"""

import dataclasses
from collections.abc import Collection, Sequence

from brojax.ops._checks import Checks
from brojax.training._records import Record, is_held_out

LOSS = "eval_loss"


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The fields are arguments of `train`."""

    monitor: str
    mode: str | None
    patience: int | None
    eval_every: int | None

    def __post_init__(self) -> None:
        check = Checks("train")
        check.require(
            isinstance(self.monitor, str) and is_held_out(self.monitor),
            "monitor",
            f"is {self.monitor!r}",
            'a held-out field of the records, such as "eval_loss" or "eval_accuracy"',
        )
        check.require(
            self.mode in ("min", "max") or (self.mode is None and self.monitor == LOSS),
            "mode",
            f"is {self.mode!r}",
            f'to be "min" or "max", to say which way {self.monitor} gets better',
        )

    def __str__(self) -> str:
        return f"the {self.mode or 'min'} of {self.monitor}"

    def require_in(self, record: Record) -> None:
        known = ", ".join(filter(is_held_out, record))
        Checks("train").require(
            self.monitor in record, "monitor", f"is {self.monitor!r}", f"to be one of {known}"
        )

    def best(self, records: Sequence[Record], among: Collection[int] | None = None) -> int:
        """The first step with the best value, or 0 if none has a finite one."""
        sign = -1 if self.mode == "max" else 1
        scores = (
            (sign * record[self.monitor], record["step"])
            for record in self._evaluated(records)
            if isinstance(record[self.monitor], float | int)
            and (among is None or record["step"] in among)
        )
        return min(scores, default=(0, 0))[1]

    def is_out_of_patience(self, records: Sequence[Record]) -> bool:
        if self.patience is None or self.eval_every is None:
            return False
        best, steps = self.best(records), (record["step"] for record in self._evaluated(records))
        # A run that was made longer also holds an evaluation at its former end.
        return sum(step > best and step % self.eval_every == 0 for step in steps) >= self.patience

    def _evaluated(self, records: Sequence[Record]) -> list[Record]:
        """Step 0 has no checkpoint, so it does not compete."""
        return [record for record in records if record["step"] and self.monitor in record]
