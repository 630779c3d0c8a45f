"""The example's GPT-2, at a tiny size. Importing this registers it."""

import runpy
from pathlib import Path

from tests.tiny import BYTE_VOCABULARY

EXAMPLE = Path(__file__).parents[2] / "examples" / "port_gpt2.py"
GPT2 = runpy.run_path(str(EXAMPLE))["GPT2"]
# The context is no multiple of the pieces of a prompt, so their padding reaches past it.
TINY_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": BYTE_VOCABULARY + 1,
    "n_embd": 16,
    "n_head": 2,
    "n_layer": 2,
    "n_positions": 40,
    "bos_token_id": 2,
    "eos_token_id": 2,
}
