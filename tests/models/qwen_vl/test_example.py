import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

import brojax

EXAMPLE = Path(__file__).parents[3] / "examples/train_qwen_vl.py"


@pytest.mark.slow
def test_the_example_trains_a_new_model_and_then_fine_tunes_it(tmp_path, monkeypatch, capsys):
    for out, flags in (tmp_path / "new", []), (tmp_path / "tuned", ["--model", tmp_path / "new"]):
        monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, "--toy", "--out", out, *flags])))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        assert "Held-out accuracy" in capsys.readouterr().out
        with Image.open(out / "answers.png") as picture:
            assert picture.width > picture.height
        assert brojax.load(out).config.model_type == "qwen2_5_vl"
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("new", "tuned")]
    assert weights[0] != weights[1]
