"""The wait from typing a command to its first output. The memory columns do not cover it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cases.decoder import MODEL
from benchmarks.harness import Case, Contender


def first_output(*arguments, **variables):
    """Start the command, and stop it at its first byte."""
    command, environment = [sys.executable, "-m", "brojax", *arguments], os.environ | variables
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # The command is to choose its own.
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        byte = process.stdout.read(1)
        process.kill()
    if not byte:
        raise RuntimeError(f"brojax {' '.join(arguments)} printed nothing")
    return [np.frombuffer(byte, np.uint8)]


def first_token(model, warm=True):
    """The first run, which is not timed, downloads the weights and fills the cache."""
    home = tempfile.TemporaryDirectory()
    if model is None:
        from tests.tiny import write_chat_checkpoint

        model = write_chat_checkpoint(Path(home.name))

    def run():
        from huggingface_hub.constants import HF_HOME

        cache = home.name if warm else tempfile.mkdtemp(dir=home.name)
        return first_output("generate", str(model), "Hi", XDG_CACHE_HOME=cache, HF_HOME=HF_HOME)

    return run


CASES = [
    Case(
        "startup/first token",
        [
            Contender("a warm cache", first_token),
            Contender("a cold cache", lambda model: first_token(model, warm=False)),
        ],
        size={"model": MODEL},
        toy={"model": None},
        tolerance=0,
        rounds=2,
    ),
    Case(
        "startup/help",
        [Contender("brojax", lambda: lambda: first_output("--help"))],
        size={},
        toy={},
    ),
]
