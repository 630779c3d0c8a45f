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

TIME_LIMIT = 900  # Seconds for one answer.


class Worker:
    """A process that runs contenders. It starts when first asked, and again after a failure."""

    def __init__(self, python):
        self.python, self.process = python, None
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def ask(self, **request):
        self.process = self.process or subprocess.Popen(
            [self.python, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )
        print(json.dumps(request), file=self.process.stdin, flush=True)
        watchdog = threading.Timer(TIME_LIMIT, self.process.kill)
        watchdog.daemon = True
        watchdog.start()
        line = self.process.stdout.readline()
        watchdog.cancel()
        if line:
            return json.loads(line)
        self.close()
        self.log.seek(0)
        raise RuntimeError(f"{request['contender']} stopped:\n{self.log.read()[-2000:]}")

    def close(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None


def check_agreement(first_file, other_file, other, tolerance):
    with np.load(first_file) as ours, np.load(other_file) as theirs:
        for i, (a, b) in enumerate(zip(ours.values(), theirs.values(), strict=True)):
            error = np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)
            if not error <= tolerance:
                raise RuntimeError(f"result {i} differs from {other}'s by {error:.2g}")


def measure(module, case, *, peer_python, toy_workers=None):
    """Return a row of figures for each contender.

    Each has a fresh process, so that its memory and threads are its own. At toy size, where
    starting would take most of the time, they share `toy_workers`, a dict by interpreter.
    """
    toy = toy_workers is not None
    size = case.size | case.toy if toy else case.size
    rows, running = [], []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for i, contender in enumerate(case.contenders):
            python = peer_python if contender.peer else sys.executable
            worker = (
                toy_workers[python]
                if toy
                else stack.enter_context(contextlib.closing(Worker(python)))
            )
            row, file = {"case": case.name, "contender": contender.name}, folder / f"{i}.npz"
            row |= worker.ask(**row, module=module, size=size, results_file=str(file))
            rows.append(row)
            if "missing" in row:
                if i == 0:
                    raise RuntimeError(row["missing"])
                continue
            running.append((contender, worker, row))
            if i and contender.compared:
                check_agreement(folder / "0.npz", file, contender.name, case.tolerance)
        rounds = [
            [worker.ask(contender=contender.name) for contender, worker, _ in running]
            for _ in range(1 if toy else case.rounds)
        ]

    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for (contender, _, row), median in zip(running, medians, strict=True):
        row |= {"seconds": median, "ratio": median / medians[0]}
        for unit, count in [("GFLOP/s", case.flops), ("GB/s", case.bytes_moved)]:
            if count and (contender.compared or row is rows[0]):
                row["rate"] = f"{count(**size) / median / 1e9:.0f} {unit}"
    return rows
