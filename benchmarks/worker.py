"""Runs one contender, and answers each line of standard input with a line of JSON."""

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
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main(module, case_name, contender_name, size, results_file):
    # Libraries print, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(**fields):
        print(json.dumps(fields), file=answers, flush=True)

    case = next(c for c in importlib.import_module(module).CASES if c.name == case_name)
    contender = next(c for c in case.contenders if c.name == contender_name)
    start = time.perf_counter()
    try:
        run = contender.setup(**json.loads(size))
    except ImportError as error:
        if not contender.peer:
            raise
        return answer(missing=str(error))
    except NotImplementedError as error:
        return answer(missing=str(error))

    setup_peak = resident_bytes("VmHWM")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    results = run()
    warm_up, peak = time.perf_counter() - start, resident_bytes("VmHWM")
    np.savez(results_file, *map(sample, results))
    del results
    if on_device := device_peak_bytes():
        answer(warm_up=warm_up, peak=on_device, working=None)
    else:
        answer(warm_up=warm_up, peak=max(peak, setup_peak), working=peak - before)

    for _ in sys.stdin:
        times = [seconds(run)]
        while sum(times) < 0.1:  # Short runs need company to be measured.
            times.append(seconds(run))
        answer(seconds=float(np.median(times)))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
