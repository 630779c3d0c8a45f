"""Runs the commands in this process, and reads what `finetune` leaves."""

import json

import numpy as np
import pytest

import brojax
from brojax.cli import main
from tests.training.toy import arrays


def command(*arguments):
    """The error's text, or None."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code or None


def finetune(model, data, out, options="", *more):
    sizes = [] if data.is_dir() else ["--seq-len", "64"]
    usual = ["--out", out, *sizes, "--lr", "0.01", "--steps", "10"]
    return command("finetune", model, data, *usual, *options.split(), *more)


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def changed(before, after):
    before, after = arrays(brojax.load(before)), arrays(brojax.load(after))
    return {name for name in before if not np.array_equal(before[name], after[name])}
