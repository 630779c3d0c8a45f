"""What a benchmark case is made of."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Contender:
    """`setup(**size)` builds the inputs and returns `run()`, which does the work once.

    `run` waits for the work to end and returns a list of JAX, torch or NumPy arrays. Each
    contender has a process of its own, so `setup` imports what it needs. `run.note`, if set, is
    shown beside the figures.
    """

    name: str
    setup: Callable
    peer: bool = False  # Runs under --peer-python.
    compared: bool = True  # False where it does other work than the first contender.


@dataclasses.dataclass(frozen=True)
class Case:
    """Contenders that are timed in turn. Ratios are to the first, which is brojax."""

    name: str
    contenders: list[Contender]
    size: dict
    toy: dict  # What --toy changes in `size`.
    platform: str = "cpu"  # A "gpu" case runs on a CPU only at toy size.
    tolerance: float = 1e-3  # On norm(difference) / norm(result), for each array.
    rounds: int = 5
    flops: Callable | None = None  # `flops(**size)`, to report a rate.
    bytes_moved: Callable | None = None  # Likewise.


def jitted(function, *args):
    """Compile `function` now, and return a `run` that calls it on `args`."""
    import jax

    args = jax.device_put(args)
    compiled = jax.jit(function).lower(*args).compile()
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(*args)))


def all_cases():
    """Yield `(module name, case)`."""
    from benchmarks import cases

    for module in pkgutil.iter_modules(cases.__path__, "benchmarks.cases."):
        for case in importlib.import_module(module.name).CASES:
            yield module.name, case
