import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("train_classifier.py", {"classifier.safetensors", "sgd_vs_adam.png"}),
        ("train_diffusion.py", {"unet.safetensors", "samples.png"}),
    ],
)
def test_an_example_runs_at_toy_size(script, files, tmp_path):
    command = [sys.executable, ROOT / "examples" / script, "--toy", "--out", tmp_path]
    subprocess.run(command, check=True)
    assert {file.name for file in tmp_path.iterdir()} == files
