"""Describes a call of an op, and compares it with its reference.

The expected gradients are central differences of the float64 reference.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from brojax import ops
from tests.ops.core import references

SIZES = {"B": 2, "T": 5, "H": 4, "W": 3, "C": 3, "D": 7, "N": 2}
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def exact_values(rng, shape):
    """Values in (−2, 2) that every float type holds exactly: none is 0, and few are equal."""
    return np.resize(rng.permutation(np.arange(-255, 256, 2)), shape) / 128


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array with named axes: `"B 2C 3"`. One that starts with B is an activation."""

    axes: str
    draw: Callable = exact_values
    varied: bool = True  # False for a constant, which has no gradient.

    @property
    def batched(self):
        return self.axes.startswith("B")


def constant(axes, draw=exact_values):
    return Operand(axes, draw, varied=False)


def positive(rng, shape):
    return np.abs(exact_values(rng, shape))


def small(axes):
    return Operand(axes, lambda rng, shape: exact_values(rng, shape) / 4)


def integers(axes, low, high, dtype=np.int32):
    return constant(axes, lambda rng, shape: rng.integers(low, high, shape, dtype))


def mask(axes):
    return constant(axes, lambda rng, shape: rng.random(shape) < 0.6)


def spectrum(axes):
    return Operand(axes, lambda rng, shape: exact_values(rng, shape) + 1j * positive(rng, shape))


def shape_of(axes, sizes):
    """An axis whose size is None is left out."""
    parsed = (re.fullmatch(r"(\d*)(\w?)", axis).groups() for axis in axes.split())
    pairs = ((int(count or 1), sizes.get(name, 1)) for count, name in parsed)
    return tuple(count * size for count, size in pairs if size is not None)


class Case:
    """`ops.<op>(*operands, **options)`, where a string among the operands is an `Operand`.

    Args:
        saves: the shapes that the backward may keep besides parameters, masks and ids. None where
            any derivative will do.
        filled: the axes that may not be empty.
        surrogate: has the gradient that the op should have, where that is not its derivative.
    """

    def __init__(self, op, *operands, saves=None, filled="", surrogate=None, **options):
        self.op, self.saves, self.filled, self.surrogate = op, saves, filled.split(), surrogate
        operands = jax.tree.map(lambda x: Operand(x) if isinstance(x, str) else x, operands)
        self.leaves, self.structure = jax.tree.flatten((operands, options))
        self.operands = [leaf for leaf in self.leaves if isinstance(leaf, Operand)]
        self.varied = [i for i, operand in enumerate(self.operands) if operand.varied]
        self.axes = sorted(set(re.findall("[A-Z]", " ".join(x.axes for x in self.operands))))

    def __repr__(self):
        return f"Case({self.op}, {self.structure.unflatten(self.leaves)})"

    def call(self, arrays, function=None):
        """The results, as a list of real arrays."""
        arrays = iter(arrays)
        leaves = [next(arrays) if isinstance(x, Operand) else x for x in self.leaves]
        args, options = self.structure.unflatten(leaves)
        results = jax.tree.leaves((function or getattr(ops, self.op))(*args, **options))
        return [
            part for y in results for part in ([y.real, y.imag] if y.dtype.kind == "c" else [y])
        ]

    def results_and_gradients(self, arrays, cotangents, transform=lambda function: function):
        call = transform(lambda arrays: self.call(arrays))

        def floats(*varied):
            chosen = dict(zip(self.varied, varied, strict=True))
            results = call([chosen.get(i, x) for i, x in enumerate(arrays)])
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)], results

        varied = (arrays[i] for i in self.varied)
        ys, backward, results = jax.vjp(floats, *varied, has_aux=True)
        return results, backward([g.astype(y.dtype) for g, y in zip(cotangents, ys, strict=True)])

    def draw(self, seed=0, **sizes):
        rng = np.random.default_rng(seed)
        return [np.asarray(x.draw(rng, shape_of(x.axes, SIZES | sizes))) for x in self.operands]


@functools.cache
def expectation(case, seed=0, **sizes):
    """`(operands, cotangents), (results, gradients)` in float64."""
    arrays, reference = case.draw(seed, **sizes), getattr(references, case.op)
    results, rng = case.call(arrays, reference), np.random.default_rng(seed + 1)
    cotangents = [exact_values(rng, y.shape) for y in results if y.dtype.kind == "f"]

    def slope(x, index, direction):
        losses, original = [], x[index]
        for step in (1e-6, -1e-6):
            x[index] = original + step * direction
            ys = case.call(arrays, case.surrogate or reference)
            losses.append(sum(np.vdot(g, y) for g, y in zip(cotangents, ys, strict=False)))
        x[index] = original
        return (losses[0] - losses[1]) / 2e-6

    def gradient(x):
        directions = (1, 1j) if x.dtype.kind == "c" else (1,)
        slopes = [sum(slope(x, i, d) / d for d in directions) for i in np.ndindex(x.shape)]
        return np.reshape(slopes, x.shape)

    return (arrays, cotangents), (results, [gradient(arrays[i]) for i in case.varied])


def cast(arrays, dtype=np.float32):
    kinds = {"f": dtype, "c": np.complex64}
    return [x.astype(kinds.get(x.dtype.kind, x.dtype)) for x in arrays]


def assert_matches(actual, expected, dtype="float32"):
    """Errors are relative to the reference's norm, or to 1 where all of it cancels."""
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert got.shape == want.shape, jax.tree_util.keystr(path)
        error = np.linalg.norm(np.asarray(got).astype(np.complex128) - want)
        limit = TOLERANCES[dtype] * max(np.linalg.norm(want), 1)
        assert error <= limit, f"{jax.tree_util.keystr(path)} is off by {error:.3g} > {limit:.3g}"


def assert_correct(case, *sizes, seed=0):
    """Check the results and gradients in float32 at each of `sizes`, in one compilation."""
    inputs, expected = zip(
        *(expectation(case, seed, **each) for each in sizes or [{}]), strict=True
    )
    run = jax.jit(lambda inputs: [case.results_and_gradients(*each) for each in inputs])
    assert_matches(run([tuple(map(cast, each)) for each in inputs]), expected)


def size_of(axes):
    return math.prod(shape_of(axes, SIZES))
