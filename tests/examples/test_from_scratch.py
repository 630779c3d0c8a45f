import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def printed(script, out):
    command = [sys.executable, ROOT / "examples" / script, "--toy", "--out", out]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_the_classifier_learns_at_toy_size(tmp_path):
    found = re.findall(r"(\w+): ([\d.]+)% held-out", printed("train_classifier.py", tmp_path))
    accuracies = {name: float(percent) for name, percent in found}
    assert accuracies["SGD"] > 70  # A guess gets 10.
    assert accuracies["Reloaded"] == accuracies["Adam"] > 70
    assert {file.name for file in tmp_path.iterdir()} == {
        "classifier.safetensors",
        "sgd_vs_adam.png",
    }


@pytest.mark.slow
def test_the_diffusion_model_learns_at_toy_size(tmp_path):
    losses = re.search(r"([\d.]+) -> ([\d.]+)", printed("train_diffusion.py", tmp_path))
    first, last = map(float, losses.groups())
    assert last < 0.75 * first
    assert {file.name for file in tmp_path.iterdir()} == {"unet.safetensors", "samples.png"}
