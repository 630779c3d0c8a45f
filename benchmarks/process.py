"""Starts a worker, and puts requests to it."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path


class Process:
    """Runs `worker.py`. It starts when first asked, and again after it has died."""

    def __init__(self, python, environment):
        self.python, self.environment = python, environment
        self.child = None

    def ask(self, request, seconds):
        """Return the answer, or a `status` and a `reason` if none comes within `seconds`."""
        if seconds <= 0:
            return {"status": "not run", "reason": "out of time"}
        if not self.child:
            self._start()
        child, deadline = self.child, time.monotonic() + seconds
        watchdog = threading.Timer(seconds, child.kill)
        watchdog.daemon = True
        watchdog.start()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=child.stdin, flush=True)
        line = child.stdout.readline()
        watchdog.cancel()
        if line:
            return json.loads(line)

        self.log.seek(0)
        last_words = self.log.read()[-2000:]
        self.close()
        if time.monotonic() >= deadline:
            return {"status": "not run", "reason": f"stopped after {seconds:.0f} s"}
        return {"status": "failed", "reason": f"{last_words}\nended with code {child.returncode}"}

    def close(self):
        if self.child:
            self.child.kill()
            with contextlib.suppress(BrokenPipeError):
                self.child.communicate()
            self.log.close()
            self.child = None

    def _start(self):
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.child = subprocess.Popen(
            [self.python, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | self.environment,
        )
