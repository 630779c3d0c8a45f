"""Runs trials in a child process, where a kernel that hangs or crashes harms nothing."""

import contextlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax

from brojax.ops._self_check._trials import TOLERANCE, Trial, largest_error
from brojax.pallas._cards import ACT_AS, acting_as

START_SECONDS = TRIAL_SECONDS = 180
# Set to 1, it skips the check: in the child, and on a card that admits only one process.
TRUST = "BROJAX_TRUST_KERNELS"

_MARK = "outcome: "
# The system ends a process at its alarm, even if it waits for the card or its parent has died.
_PROGRAM = (
    "import signal; signal.signal(signal.SIGALRM, signal.SIG_DFL); signal.alarm({seconds});"
    f"from {__name__} import _serve; _serve()"
)
# Only these are held against a kernel. A full card or a scheduler's signal says nothing of it.
_CRASHES = "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"
_CARD_FAULTS = re.compile("CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH_FAILED)")
_NO_ROOM = re.compile("RESOURCE_EXHAUSTED|ALLOC_FAILED|out.of.memory", re.IGNORECASE)


class Outcome(NamedTuple):
    name: str
    passed: bool
    detail: str
    conclusive: bool = True  # False where the cause may not be the kernel's.


def run_trials(trials: Sequence[Trial], device: Any) -> Iterator[Outcome]:
    """Each one's outcome on that device, up to one that hangs or crashes."""
    try:
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            _child(trials, device, log) as child,
        ):
            reports = (line.partition(_MARK)[2] for line in child.stdout if _MARK in line)
            started = next(reports, None)
            for trial in trials:
                if report := next(reports, None):
                    yield Outcome(*json.loads(report))
                    continue
                status = child.wait()
                log.seek(0)
                words = log.read().strip().rpartition("\n")[2]
                yield _ended(trial, status, words) if started else _unstarted(trial, words)
                return
    except OSError as error:
        yield _unstarted(trials[0], str(error))


@contextlib.contextmanager
def _child(trials: Sequence[Trial], device: Any, log: IO[str]) -> Iterator[Any]:
    # The user's settings, such as a transfer guard, could fail a trial of sound kernels.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")} | {
        "JAX_PLATFORMS": "cuda" if device.platform == "gpu" else device.platform,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # It takes only what a trial needs.
        TRUST: "1",
        ACT_AS: acting_as.value or "",
    }
    command = [sys.executable, "-P", "-c", _PROGRAM.format(seconds=START_SECONDS)]
    with tempfile.TemporaryFile() as request:
        pickle.dump((device.local_hardware_id, TRIAL_SECONDS, trials), request)
        request.seek(0)
        with subprocess.Popen(
            command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment, text=True
        ) as child:
            try:
                yield child
            finally:
                child.kill()


def _unstarted(trial: Trial, cause: str) -> Outcome:
    cure = f"if the card admits only one process, {TRUST}=1 skips the check"
    return Outcome(trial.name, False, f"could not start ({cause}); {cure}", conclusive=False)


def _ended(trial: Trial, status: int, last_words: str) -> Outcome:
    cause = {-number: number.name for number in signal.Signals}.get(status, f"exit status {status}")
    if cause == "SIGALRM":
        return Outcome(trial.name, False, f"hung for {TRIAL_SECONDS} s")
    conclusive = cause in _CRASHES and not _NO_ROOM.search(last_words)
    return Outcome(trial.name, False, f"crashed ({cause}) {last_words}".strip(), conclusive)


def _serve() -> None:
    card, seconds, trials = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_cuda_visible_devices", str(card))
    jax.block_until_ready(jax.device_put(0.0))
    print(_MARK, "started", flush=True)
    for trial in trials:
        signal.alarm(seconds)
        print(_MARK, json.dumps(_attempt(trial)), flush=True)


def _attempt(trial: Trial) -> Outcome:
    try:
        error = largest_error(trial)
    except Exception as failure:  # A kernel that does not compile is a finding too.
        detail = str(failure).strip().partition("\n")[0] or type(failure).__name__
        return Outcome(trial.name, False, detail, bool(_CARD_FAULTS.search(str(failure))))
    return Outcome(trial.name, error <= TOLERANCE, f"error {error:.4f}")
