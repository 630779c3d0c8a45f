"""What holds for every example, checked without training."""

import ast
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_uses_only_the_public_api(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("brojax.")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


@pytest.mark.parametrize(
    ("script", "place"),
    [
        ("finetune_lm.py", "."),
        ("finetune_dinov2.py", "."),
        ("train_qwen_vl.py", "."),
        ("finetune_sam.py", "model"),
        ("train_qwen3_next.py", "model"),
    ],
)
def test_it_leaves_a_model_in_its_folder_alone(script, place, tmp_path, monkeypatch, capsys):
    (tmp_path / place).mkdir(exist_ok=True)
    (config := tmp_path / place / "config.json").write_text("mine")
    monkeypatch.setattr(sys, "argv", [script, "--out", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert "holds a model, which would be lost" in capsys.readouterr().err
    assert config.read_text() == "mine"
