import subprocess
import sys
from pathlib import Path

import pytest

import brojax

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_sam.py"


@pytest.mark.slow
def test_it_runs_at_toy_size(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "--toy", "--out", tmp_path], check=True)
    assert {file.name for file in tmp_path.iterdir()} == {"data", "model", "before_after.png"}
    assert brojax.load(tmp_path / "model").config.vision_config.image_size == 1024
