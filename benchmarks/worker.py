"""Runs contenders, and answers each line of JSON on standard input with another."""

import ctypes
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

SAMPLE_SIZE = 1 << 18


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def device_peak_bytes():
    """The most GPU memory that this process has held, or None if it uses no GPU."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if (jax := sys.modules.get("jax")) and jax.default_backend() == "gpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    return None


def sample(array):
    """Evenly spread values: enough to compare, without writing whole gradients to disk."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().float().numpy()
    array = np.asarray(array)
    return array.flat[:: (array.size // SAMPLE_SIZE) | 1].astype(np.float64)


def seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def start(module, case, contender, size, results_file):
    """Set a contender up and run it once. Return its `run`, and the figures so far."""
    case = next(c for c in importlib.import_module(module).CASES if c.name == case)
    contender = next(c for c in case.contenders if c.name == contender)
    began = time.perf_counter()
    unavailable = (ImportError, NotImplementedError) if contender.peer else NotImplementedError
    try:
        run = contender.setup(**size)
    except unavailable as error:
        return None, {"missing": str(error)}

    setup_peak = resident_bytes("VmHWM")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    results = run()
    warm_up, peak = time.perf_counter() - began, resident_bytes("VmHWM")
    np.savez(results_file, *map(sample, results))
    figures = {"warm_up": warm_up, "note": getattr(run, "note", "")}
    if on_device := device_peak_bytes():
        return run, figures | {"peak": on_device, "working": None}
    return run, figures | {"peak": max(peak, setup_peak), "working": peak - before}


def median_seconds(run):
    times = [seconds(run)]
    while sum(times) < 0.1:  # Short runs need company to be measured.
        times.append(seconds(run))
    return float(np.median(times))


def main():
    # Libraries print, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    runs = {}
    for request in map(json.loads, sys.stdin):
        if "module" in request:
            runs[request["contender"]], answer = start(**request)
        else:
            answer = median_seconds(runs[request["contender"]])
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
