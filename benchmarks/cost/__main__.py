"""Count what the train and decode steps would do on a card. It needs the CUDA compiler alone."""

import argparse

import jax
from rich.console import Console
from rich.table import Column, Table

from benchmarks.cost.floors import Floor
from benchmarks.cost.models import SUBJECTS
from benchmarks.cost.steps import decode_step, train_step
from brojax._catalogue import CATALOGUE

STEPS = {"train": train_step, "decode": decode_step}
HEADINGS = "host waits", "launches", "floor", "MB", "floor", "GFLOP", "floor", "est. ms", "floor"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    names = ", ".join(SUBJECTS)
    parser.add_argument("filters", nargs="*", help=f"parts of MODEL/train or MODEL/decode: {names}")
    parser.add_argument("--card", choices=CATALOGUE, default="H100")
    parser.add_argument("--launches", action="store_true", help="list every launch too")
    options = parser.parse_args()
    options.steps = [
        (subject, kind)
        for subject in SUBJECTS
        for kind in STEPS
        if any(text in f"{subject}/{kind}" for text in options.filters or [""])
    ]
    if not options.steps:
        parser.error(f"no step matches {options.filters}")
    return options


def roofline(work, card):
    """An estimate in seconds: each launch at the card's peak, and no time between launches."""
    return max(work.bytes / card.bandwidth, work.flops / card.flops)


def figures(launches, floors, card):
    floor = sum(floors, Floor())
    return (
        f"{sum(x.times for x in launches if x.waits):,}",
        f"{sum(x.times for x in launches if not x.waits):,}",
        f"{floor.launches:,}",
        f"{sum(x.times * x.bytes for x in launches) / 1e6:,.1f}",
        f"{floor.bytes / 1e6:,.1f}",
        f"{sum(x.times * x.flops for x in launches) / 1e9:,.1f}",
        f"{floor.flops / 1e9:,.1f}",
        f"{sum(x.times * roofline(x, card) for x in launches) * 1e3:,.3f}",
        f"{sum(roofline(x, card) for x in floors) * 1e3:,.3f}",
    )


def table_of(name, step, card, *, each_launch):
    caption = f"Peak memory {step.peak / 1e9:.2f} GB, floor {step.least_peak / 1e9:.2f} GB."
    if any(launch.waits for launches in step.parts.values() for launch in launches):
        caption += " A loop of unknown length counts once, so a row with host waits is too low."
    if step.graphs:
        caption += f" The host starts: {', '.join(step.graphs)}."
    columns = (Column(heading, justify="right") for heading in HEADINGS)
    layout = {"box": None, "title_justify": "left", "caption_justify": "left", "pad_edge": False}
    table = Table("part", *columns, title=f"\n{name}, {card.name}", caption=caption, **layout)
    for part, launches in step.parts.items():
        table.add_row(part, *figures(launches, [step.floors.get(part, Floor())], card))
        for launch in launches if each_launch else ():
            primitive = launch.scope.rpartition("/")[2]
            table.add_row(f"  {launch.name} {primitive}", *figures([launch], [], card))
    everything = [launch for launches in step.parts.values() for launch in launches]
    table.add_row("all", *figures(everything, step.floors.values(), card))
    return table


def main():
    options, console = parse_arguments(), Console(width=200, markup=False)
    card = CATALOGUE[options.card]
    jax.config.update("jax_platforms", "cpu")
    for subject, kind in options.steps:
        if step := STEPS[kind](SUBJECTS[subject], card):
            name = f"{subject}/{kind}, cut to {SUBJECTS[subject].layers} layers"
            console.print(table_of(name, step, card, each_launch=options.launches))


if __name__ == "__main__":
    main()
