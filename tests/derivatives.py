"""The ways to take a second derivative, and the same by differences in float64."""

import functools
import itertools

import jax
import numpy as np
import pytest

from brojax import ops

# One-sided differences of second order. At a kink they see only the side that they step to.
STENCIL = {0: -1.5, 1: 2.0, 2: -0.5}


def slope(function):
    """Of a function of one number, at 0."""
    return _converged(functools.partial(_difference, function))


def mixed_slope(function):
    """Of a function of two numbers, by both."""
    return _converged(lambda h: _difference(lambda a: _difference(lambda b: function(a, b), h), h))


def _difference(function, step):
    return sum(weight * function(i * step) for i, weight in STENCIL.items()) / step


def _converged(estimate):
    """At the step where halving changes it least. A longer one bends, and a shorter one rounds."""
    changes = {}
    for coarse, fine in itertools.pairwise(estimate(2.0**-n) for n in range(12, 21)):
        changes[fine] = abs(fine - coarse)
        if changes[fine] <= 1e-5 * max(abs(fine), 1):
            break
    return min(changes, key=changes.get)


def autodiff(function):
    def call(*operands):
        with ops.use_implementation("autodiff"):
            return function(*operands)

    return call


def forward_over_reverse(loss, x, v):
    """The gradient, and the Hessian times v."""
    return jax.jvp(jax.grad(loss), (x,), (v,))


def reverse_over_reverse(loss, x, v):
    gradient, backward = jax.vjp(jax.grad(loss), x)
    return gradient, backward(v)[0]


def reverse_over_forward(loss, x, v):
    """The slope along v, and the Hessian times v."""
    return jax.value_and_grad(lambda x: jax.jvp(loss, (x,), (v,))[1])(x)


def forward_over_forward(loss, x, v, u):
    """The slope along v, and its slope along u."""
    return jax.jvp(lambda x: jax.jvp(loss, (x,), (v,))[1], (x,), (u,))


def assert_along(vector, direction, expected, name, tolerance=1e-4):
    """The error is relative to the size of the terms of the product, or to 1."""
    pairs = zip(jax.tree.leaves(vector), jax.tree.leaves(direction), strict=True)
    terms = np.concatenate([np.ravel(np.asarray(a) * b).real for a, b in pairs])
    limit = tolerance * max(np.linalg.norm(terms), 1)
    assert abs(terms.sum() - expected) <= limit, f"{name} gives {terms.sum()}, not {expected}"


def sampled(*values, id, always):
    """A test's parameters. Compiling all of them takes too long for every run."""
    return pytest.param(*values, id=id, marks=() if always else pytest.mark.all_derivatives)
