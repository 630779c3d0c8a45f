import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "grpo_lm.py"


def test_the_reward_and_the_held_out_sums():
    example = runpy.run_path(str(SCRIPT))
    replies = ["5 + 7 = 12.", "12 + 7 = 19", "112", "twelve"]
    assert example["reward"](replies, [{"sum": 12}] * 4) == [True, False, False, False]
    trained, held_out = (
        {frozenset(row["prompt"][-1]["content"].strip("?").split()) for row in rows}
        for rows in example["questions"](0)
    )
    assert (len(trained), len(held_out), trained & held_out) == (81, 24, set())


@pytest.mark.slow
def test_it_runs_at_toy_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--toy", "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    assert "Right on held-out sums" in capsys.readouterr().out
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
