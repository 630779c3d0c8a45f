import re
import subprocess
import sys

import pytest

import brojax


@pytest.mark.slow
def test_the_language_model_example_lowers_the_held_out_loss(tmp_path):
    command = [sys.executable, "examples/finetune_lm.py", "--toy", "--out", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", printed).groups()
    assert float(after) < float(before)
    assert brojax.load(tmp_path).config.vocab_size == 49152
