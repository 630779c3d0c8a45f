"""`python -m tests.training.killing FOLDER KILLS` trains in FOLDER/alone, and in FOLDER/killed
with that many SIGKILLs. It prints how many of them fell inside a save.

Each attempt is a forked process, which spares it the imports.
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path

import jax
import matplotlib.figure  # noqa: F401
import orbax.checkpoint  # noqa: F401

import brojax
from tests.training.toy import Net, batch, warmed_adam

train = brojax.train  # Imported here, once.


def attempt(out, steps, stepped):
    model = Net()
    options = {"save_every": 2, "resume": True, "callback": lambda _: stepped.send(None)}
    train(model, batch, optimizer=warmed_adam(), steps=steps, out=out, progress=False, **options)
    brojax.save_weights(model, out / "final.safetensors")


def main(folder, kills):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    context, draws = multiprocessing.get_context("fork"), random.Random(0)

    def start(name, steps):
        heard, stepped = context.Pipe(duplex=False)
        process = context.Process(target=attempt, args=(folder / name, steps, stepped))
        process.start()
        stepped.close()
        return process, heard

    def saving():
        return any((folder / "killed/checkpoints").glob("*tmp*"))

    inside_a_save = 0
    for kill in range(kills):
        process, heard = start("killed", 10**6)
        heard.recv()
        time.sleep(draws.uniform(0, 0.6))
        while kill % 2 and process.is_alive() and not saving():
            time.sleep(0.001)
        process.kill()
        process.join()
        assert process.exitcode == -9
        inside_a_save += saving()

    steps = 4 + (folder / "killed/metrics.jsonl").read_text().count("\n")
    for name in ("killed", "alone"):
        process, heard = start(name, steps)
        process.join()
        assert process.exitcode == 0
    print(inside_a_save)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
