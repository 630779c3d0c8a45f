import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import brojax

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_qwen3_next.py"


@pytest.mark.slow
def test_the_example_learns_and_saves_a_model_with_its_tokenizer(tmp_path):
    command = [sys.executable, EXAMPLE, "--toy", "--out", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    assert "> The return value" in printed
    assert (tmp_path / "run" / "loss.png").stat().st_size
    first, *_, last = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert last["eval_loss"] < first["eval_loss"] - 0.3

    # Beside a Qwen config, transformers must still split words as they were split in training.
    folder, text = tmp_path / "model", "In Python 3.11, x.__len__() returns 1024."
    assert brojax.load(folder).config.experts.num_experts == 8
    trained = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert brojax.load_processor(folder)(text)["input_ids"].tolist() == [trained]
