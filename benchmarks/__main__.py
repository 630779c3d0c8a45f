"""Measure brojax beside its peers."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.harness import all_cases
from benchmarks.measure import Worker, measure


def main():
    has_gpu = shutil.which("nvidia-smi") and os.environ.get("JAX_PLATFORMS") != "cpu"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run the cases whose name holds one of these")
    parser.add_argument("--platform", choices=["cpu", "gpu"], default="gpu" if has_gpu else "cpu")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--toy", action="store_true", help="only check that every case runs")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if options.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"

    cases = [
        (module, case)
        for module, case in all_cases()
        if any(text in case.name for text in options.filters or [""])
        and (options.toy or case.platform == options.platform)
    ]
    if not cases:
        parser.error(f"no {options.platform} case matches {options.filters}")
    peer_python = Path(shutil.which(options.peer_python) or options.peer_python).absolute()
    toy_workers = {p: Worker(p) for p in (sys.executable, peer_python)} if options.toy else None
    options.out.mkdir(parents=True, exist_ok=True)
    rows, failures = [], 0
    for module, case in cases:
        print(case.name, file=sys.stderr)
        try:
            rows += measure(module, case, peer_python=peer_python, toy_workers=toy_workers)
        except (RuntimeError, ValueError, OSError) as error:
            failures += 1
            print(f"FAILED {case.name}: {error}", file=sys.stderr)
        (options.out / "results.json").write_text(json.dumps(rows, indent=1))
    for worker in (toy_workers or {}).values():
        worker.close()

    report.print_table(rows)
    report.save_chart(rows, options.out / "ratios.png")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
