"""Runs a model in float64. The ops compute in float32, whatever they are given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

INLINED = ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


def in_float64(function, *examples):
    """`function`, traced on `examples`, with each float32 of its program made a float64."""
    program = jax.make_jaxpr(function)(*examples)
    run = jax.jit(lambda *leaves: _evaluate(program, *leaves))

    def call(*operands):
        with jax.enable_x64():
            (result,) = run(*jax.tree.leaves(operands))
            assert result.dtype == np.float64
            return np.asarray(result)

    return call


def _evaluate(program, *operands):
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(var):
        value = var.val if isinstance(var, core.Literal) else values[var]
        return jnp.asarray(value, _wide(var.aval.dtype))

    for equation in jaxpr.eqns:
        operands, primitive = list(map(read, equation.invars)), equation.primitive
        if primitive.name in INLINED:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _evaluate(inner, *operands)
        else:
            options = {name: _widened(x) for name, x in equation.params.items()}
            results = primitive.bind(*operands, **options)
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _wide(dtype):
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _widened(option):
    if isinstance(option, core.ClosedJaxpr):
        shapes = (jax.ShapeDtypeStruct(x.shape, _wide(x.dtype)) for x in option.in_avals)
        return jax.make_jaxpr(lambda *operands: _evaluate(option, *operands))(*shapes)
    if type(option) is tuple:
        return tuple(map(_widened, option))
    return _wide(option) if isinstance(option, np.dtype) else option
