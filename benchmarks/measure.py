"""Measures one case: starts its contenders, checks that they agree, and times them in turn."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

TIME_LIMIT = 900  # Seconds for one case.


class Worker:
    """A contender in a process of its own, so that its memory and threads are its own too."""

    def __init__(self, python, module, case, contender, size, folder):
        self.name, self.compared = contender.name, contender.compared
        self.results, self.log = folder / "results.npz", folder / "log"
        command = [python, "-m", "benchmarks.worker", module, case.name, self.name]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, json.dumps(size), self.results],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=Path(__file__).parents[1],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            )
        self.watchdog = threading.Timer(TIME_LIMIT, self.process.kill)
        self.watchdog.start()

    def answer(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"{self.name} stopped:\n{self.log.read_text()[-2000:]}")

    def time(self):
        print(file=self.process.stdin, flush=True)
        return self.answer()["seconds"]

    def close(self):
        self.watchdog.cancel()
        self.process.kill()
        self.process.communicate()


def check_agreement(first, other, tolerance):
    with np.load(first.results) as ours, np.load(other.results) as theirs:
        for i, (a, b) in enumerate(zip(ours.values(), theirs.values(), strict=True)):
            error = np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)
            if not error <= tolerance:
                raise RuntimeError(f"result {i} differs from {other.name}'s by {error:.2g}")


def measure(module, case, *, toy, peer_python):
    """Return a row of figures for each contender."""
    size = case.size | case.toy if toy else case.size
    rows, workers = {}, []
    with contextlib.ExitStack() as stack:
        for contender in case.contenders:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            python = peer_python if contender.peer else sys.executable
            worker = Worker(python, module, case, contender, size, folder)
            stack.callback(worker.close)
            rows[worker.name] = {"case": case.name, "contender": worker.name} | worker.answer()
            if "missing" not in rows[worker.name]:
                workers.append(worker)
            elif not workers:
                raise RuntimeError(rows[worker.name]["missing"])
        for other in workers[1:]:
            if other.compared:
                check_agreement(workers[0], other, case.tolerance)
        rounds = [[worker.time() for worker in workers] for _ in range(1 if toy else case.rounds)]

    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for worker, median in zip(workers, medians, strict=True):
        row = rows[worker.name]
        row |= {"seconds": median, "ratio": median / medians[0]}
        for unit, count in [("GFLOP/s", case.flops), ("GB/s", case.bytes_moved)]:
            if count and (worker.compared or worker is workers[0]):
                row["rate"] = f"{count(**size) / median / 1e9:.0f} {unit}"
    return list(rows.values())
