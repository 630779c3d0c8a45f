"""Holds the ops' and the kernels' jaxtyping annotations to the calls that the op tests make.

A call is checked once it has returned, so that bad input still gets the op's own message.
"""

import contextlib
import functools
import inspect

import jax
import jaxtyping
import numpy as np
from jaxtyping import jaxtyped

_checking = False


def install():
    """Call this before the ops are imported."""
    # jaxtyped would check a call before it runs, and compile two functions for every closure.
    jaxtyping.jaxtyped = lambda typechecker: typechecker
    jaxtyping.install_import_hook(["brojax.ops", "brojax.pallas"], f"{__name__}.checked")


@contextlib.contextmanager
def checking():
    global _checking
    _checking = True
    try:
        yield
    finally:
        _checking = False


def checked(function):
    annotations = function.__annotations__ if inspect.isfunction(function) else {}
    hints = {name: hint for name, hint in annotations.items() if _has_shapes(hint)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **options):
        result = function(*args, **options)
        if _checking:
            values = signature.bind(*args, **options).arguments | {"return": result}
            _check(function, hints, values)
        return result

    return call


def _has_shapes(hint):
    return hasattr(hint, "dim_str") or any(map(_has_shapes, getattr(hint, "__args__", ())))


def _check(function, hints, values):
    from beartype import BeartypeConf
    from beartype.door import is_bearable

    values = {name: _as_arrays(x) for name, x in values.items() if name in hints}
    where = f"{function.__module__}.{function.__name__}"

    def check(name):
        fits = is_bearable(values[name], hints[name], conf=BeartypeConf(is_pep484_tower=True))
        assert fits, f"{where}: {name} is no {hints[name]}, among {values}"

    with jaxtyped("context"):
        for name in values:  # An axis such as 2*C may come before the one that gives C.
            with contextlib.suppress(jaxtyping.AnnotationError):
                check(name)
        for name in values:
            check(name)


class _Outline:
    """Passes for a JAX array, since the ops take NumPy's too."""

    __class__ = jax.Array

    def __init__(self, x):
        self.shape, self.dtype = x.shape, x.dtype

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


def _as_arrays(x):
    if type(x) in (tuple, list):
        return type(x)(map(_as_arrays, x))
    if jax.export.is_symbolic_dim(x):
        return 0  # It stands for an int.
    is_array = isinstance(x, np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Array)
    return _Outline(x) if is_array and not isinstance(x, float) else x
