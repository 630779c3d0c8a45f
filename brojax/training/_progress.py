"""What a run shows while it goes, and the plot that it leaves."""

import datetime
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from brojax._terminal import printable
from brojax.sharding._hosts import is_first

Record = dict[str, Any]

_SECONDS_BETWEEN_LINES = 20


class Display:
    """A bar on a terminal, and a line now and then in a log file. Both go to standard error."""

    def __init__(self, done: int, steps: int, *, shown: bool) -> None:
        self.steps, self.shown = steps, shown
        self.console = Console(
            stderr=True,
            quiet=not is_first(),
            highlight=False,
            markup=False,
            emoji=False,
            soft_wrap=True,
        )
        columns = ("step", MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"))
        self.bar = Progress(
            *columns,
            console=self.console,
            disable=not (shown and self.console.is_terminal),
            redirect_stdout=False,
        )
        self.task = self.bar.add_task("compiling", total=steps, completed=done)
        self.finished: list[tuple[int, float]] = []  # The first step, which compiles, and the last.
        self.last_line = -math.inf

    def __enter__(self) -> "Display":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def note(self, text: str) -> None:
        self.console.print(printable(text))

    def show(self, record: Record) -> None:
        step, now = record["step"], time.monotonic()
        if "skipped" in record:
            self.note(f"step {step} changed nothing: {record['skipped']}")
        if "loss" in record:
            self.finished[1:] = [(step, now)]
            summary = "  ".join(self._parts(record))
            self.bar.update(self.task, completed=step, description=summary)
            due = now - self.last_line > _SECONDS_BETWEEN_LINES or step == self.steps
            if self.shown and self.bar.disable and due:
                self.last_line = now
                self.note(f"step {step}/{self.steps}  {summary}")
        if self.shown and "eval_loss" in record:
            self.note(f"step {step}/{self.steps}  held-out loss {_number(record['eval_loss']):.4f}")

    def _parts(self, record: Record) -> list[str]:
        parts = [f"loss {_number(record['loss']):.4f}"]
        (first, began), (last, now) = self.finished[0], self.finished[-1]
        if last > first:
            unit = "tokens" if "tokens_per_second" in record else "examples"
            rate = record[f"{unit}_per_second"]
            left = round((now - began) / (last - first) * (self.steps - last))
            parts.append(f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s")
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        return parts


def plot_losses(records: Sequence[Mapping[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def curve(name: str) -> np.ndarray:
        points = [(r["step"], r[name]) for r in records if r.get(name) is not None]
        return np.reshape(points, (-1, 2)).T

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.plot(*curve("loss"), label="training", linewidth=1)
    if (held_out := curve("eval_loss")).size:
        axes.plot(*held_out, "o-", label="held out")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(file, dpi=120, format="png")


def _number(value: float | None) -> float:
    return math.nan if value is None else value
