"""What a run shows while it goes, and the plot that it leaves."""

import datetime
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, track

from brojax._terminal import printable
from brojax.sharding._hosts import is_first
from brojax.training._records import HELD_OUT, Record, is_held_out, is_metric, numbers_in

_SECONDS_BETWEEN_LINES = 20

_MOST_PANELS = 9  # The plot is drawn again at each checkpoint.


def tracked(items: Any, description: str) -> Iterable[Any]:
    """The items, with a bar on a terminal while they last."""
    console = Console(stderr=True)
    is_shown = console.is_terminal and is_first()
    return track(items, description, console=console, transient=True, disable=not is_shown)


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
        summary = TextColumn("{task.description}", markup=False)
        columns = ("step", MofNCompleteColumn(), BarColumn(20), summary)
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
            summary = printable("  ".join(self._parts(record)))
            self.bar.update(self.task, completed=step, description=summary)
            due = now - self.last_line > _SECONDS_BETWEEN_LINES or step == self.steps
            if self.shown and self.bar.disable and due:
                self.last_line = now
                self.note(f"step {step}/{self.steps}  {summary}")
        if self.shown and "eval_loss" in record:
            held_out = [_shown(n, x) for n, x in record.items() if is_held_out(n)]
            self.note(f"step {step}/{self.steps}  held-out {'  '.join(held_out)}")

    def _parts(self, record: Record) -> list[str]:
        parts = [_shown(n, x) for n, x in record.items() if n == "loss" or is_metric(n)]
        (first, began), (last, now) = self.finished[0], self.finished[-1]
        if last > first:
            unit = "tokens" if "tokens_per_second" in record else "examples"
            rate = record[f"{unit}_per_second"]
            left = round((now - began) / (last - first) * (self.steps - last))
            parts.append(f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s")
            parts.append(f"{datetime.timedelta(seconds=left)} left")
        return parts


def plot(records: Sequence[Record], file: Path) -> None:
    """A panel for the loss, and one below it for each of the first few metrics."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    curves: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        for name, value in numbers_in(record).items():
            curves.setdefault(name, []).append((record["step"], value))
    names = ["loss", *sorted(filter(is_metric, {name.removeprefix(HELD_OUT) for name in curves}))]
    del names[_MOST_PANELS:]

    figure = Figure(figsize=(7, 1.5 + 2.5 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for name, axes in zip(names, panels, strict=True):
        axes.plot(*np.reshape(curves.get(name, []), (-1, 2)).T, label="training", linewidth=1)
        if HELD_OUT + name in curves:
            axes.plot(*np.transpose(curves[HELD_OUT + name]), "o-", label="held out")
        axes.set_ylabel(name, parse_math=False)
        axes.grid(alpha=0.3)
    panels[0].legend(loc="upper right")
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(file, dpi=120, format="png")


def _shown(name: str, value: float | None) -> str:
    return f"{name.removeprefix(HELD_OUT)} {math.nan if value is None else value:.4f}"
