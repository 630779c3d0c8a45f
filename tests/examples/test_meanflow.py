import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "train_meanflow.py"


@pytest.mark.slow
def test_one_step_draws_varied_digits_of_the_class_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--toy", "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    agreement, variety = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert agreement >= 90
    assert 45 <= variety <= 120
    assert {file.name for file in tmp_path.iterdir()} == {"meanflow.safetensors", "samples.png"}
