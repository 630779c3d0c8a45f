"""The benchmark harness, on contenders that need only NumPy. Its workers import this module."""

import functools
import math
import os
import sys

import numpy as np

from benchmarks.harness import Case, Contender, all_cases
from benchmarks.measure import JAX_SHARE, Bench


def returning(*results):
    return lambda: [np.array(result) for result in results]


def case(name, *setups, **options):
    setups = [functools.partial(returning, 1.0, [2.0, 3.0]), *setups]
    contenders = [Contender(str(i), setup, peer=True) for i, setup in enumerate(setups)]
    return Case(name, contenders, size={}, toy={}, rounds=1, **options)


CASES = [
    case("close", lambda: returning(1.0, [2.0, 3.1]), tolerance=(0, 0.1)),
    case("far", lambda: returning(1.01, [2.0, 3.0]), tolerance=(0, 0.1)),
    case("not a number", lambda: returning(np.nan, [2.0, 3.0])),
    case("fewer results", lambda: returning(1.0)),
    case("raises", lambda: 1 / 0),
    case("absent", lambda: __import__("no_such_peer")),
    case("dies", lambda: os._exit(3)),
]


def measure(cases, *, toy, seconds=math.inf):
    bench = Bench(sys.executable, gpu=False, toy=toy, seconds=seconds)
    return bench.measure([("tests.test_benchmarks", case) for case in cases])


def test_only_contenders_that_agree_are_timed_and_a_failure_stops_no_other():
    rows = measure(CASES[:-1], toy=True) + measure(CASES[-1:], toy=False)
    statuses = [row["status"] for row in rows]
    assert statuses[:2] == ["ok", "ok"]
    assert statuses[2:8] == ["failed"] * 6
    assert statuses[8:] == ["ok", "failed", "ok", "missing", "ok", "failed"]
    assert all(("ratio" in row) == (row["status"] == "ok") for row in rows)


def test_cases_past_the_time_budget_are_reported_as_not_run():
    for seconds in (0, 0.01):
        assert {row["status"] for row in measure(CASES[:1], toy=False, seconds=seconds)} == {
            "not run"
        }


def test_cases_that_share_a_card_leave_torch_its_part():
    cases = [(module, case) for module, case in all_cases() if case.platform == "gpu"]
    groups = Bench(sys.executable, gpu=True, toy=False, seconds=1).groups(cases)
    assert [case for group in groups for case in group] == cases
    assert all(sum(case.jax_share or 0 for _, case in group) <= JAX_SHARE for group in groups)
