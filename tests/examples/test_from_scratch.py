import re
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


@pytest.mark.slow
def test_the_page_on_defining_a_model_runs_as_written(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "defining-a-model.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out == "[[7 6 5 4 3 2 1 0]]\n"
