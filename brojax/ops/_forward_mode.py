"""Refuses forward mode on an op's own backward, in words that name the op and the cure.

JAX cannot tell `jvp` from `grad` while it traces an op: both make a program of tangents, which
`grad` then transposes. So a mark on a tangent vanishes if it is transposed, and raises if it runs.
"""

import traceback
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def reverse_only(operands: Any) -> Any:
    """The operands as they are. Their tangents can be transposed, but not computed."""
    leaves, structure = jax.tree.flatten(operands)
    return jax.tree.unflatten(structure, _operands.bind(*leaves, op=_called_op()))


def _called_op() -> str:
    """The outermost function of `brojax.ops` that is running. Many ops share one backward."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    ours = (f for f in frames if f.f_globals.get("__name__", "").startswith("brojax.ops."))
    return [frame.f_code.co_name for frame in ours][-1]


def _mark(primals: Any, tangents: Any, *, op: str) -> tuple[Any, Any]:
    # For `grad` of a `jvp`, which may follow the primals alone. Being unused, this saves nothing.
    _tangent.bind(next(t for t in tangents if not isinstance(t, ad.Zero)), *primals, op=op)
    # The primals go on unmarked. Otherwise a backward that saves a weight would save a copy.
    return primals, [t if isinstance(t, ad.Zero) else _tangent.bind(t, op=op) for t in tangents]


def _refuse(*_: Any, op: str) -> NoReturn:
    raise TypeError(
        f"{op}: forward-mode differentiation (jvp, jacfwd, linearize) cannot use this op's "
        'backward; call it inside `with brojax.ops.use_implementation("autodiff"):`'
    )


_operands = Primitive("reverse_only")
_operands.multiple_results = True
_operands.def_impl(lambda *xs, op: xs)
_operands.def_abstract_eval(lambda *xs, op: xs)
mlir.register_lowering(_operands, lambda _, *xs, op: xs)
batching.primitive_batchers[_operands] = lambda xs, axes, op: (_operands.bind(*xs, op=op), axes)
ad.primitive_jvps[_operands] = _mark

_tangent = Primitive("reverse_only_tangent")
_tangent.def_impl(_refuse)
_tangent.def_abstract_eval(lambda x, *_, op: x)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = ad.primitive_jvps[_tangent] = _refuse
ad.primitive_transposes[_tangent] = lambda g, _, *, op: [g]
