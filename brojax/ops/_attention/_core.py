"""The one differentiable attention, and the choice of what runs it.

Its operands are always `(q, k, v, visibility, scoring)`, for the XLA path and the kernels alike.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from brojax._attention_spec import Scoring
from brojax.ops._attention import _xla
from brojax.ops._implementation import Backend, Choice, Implementation, choose, late
from brojax.ops._vjp import define_op, sum_to_shape
from brojax.pallas import attention as kernels
from brojax.sharding import per_shard

# Where the batch and the heads are, for `per_shard`.
_TOKENS, _LSE = "b.h", "bh"
_OPERAND_AXES = (_TOKENS, _TOKENS, _TOKENS, "b", "BH")


_kernel = functools.partial(late, kernels)
_BACKENDS = (
    Backend(_kernel("forward"), _kernel("backward"), kernels.obstacle),
    Backend(_xla.forward, _xla.backward),
)
_BACKENDS_FOR_A_CACHE = (
    Backend(_kernel("decode"), _kernel("backward"), kernels.decode_obstacle),
    *_BACKENDS,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one call runs. It is settled early, since the backward is traced late."""

    choice: Choice
    span: int | None = None  # About how many keys a query sees, for XLA's tiles and kernels' costs.

    def forward(self, *operands: Any) -> tuple[Array, Array]:
        run = functools.partial(self.choice.forward, span=self.span)
        return per_shard(run, *operands, axes=_OPERAND_AXES, result_axes=(_TOKENS, _LSE))

    def backward(self, *operands: Any) -> tuple[Array, Array, Array, Scoring]:
        *grads, dscoring = per_shard(
            functools.partial(self.choice.backward, span=self.span),
            *operands,
            axes=(*_OPERAND_AXES, _TOKENS, _LSE, _TOKENS),
            result_axes=(_TOKENS, _TOKENS, _TOKENS, "bh"),
        )
        return *grads, jax.tree.map(_sum_like, dscoring, operands[4])


def _sum_like(gradient: Array, bias: Array) -> Array:
    """A bias that devices share comes back with one gradient from each of them."""
    return sum_to_shape(gradient, bias.shape).astype(bias.dtype)


def plan(
    op: str,
    implementation: Implementation | None,
    operands: tuple[Any, ...],
    *,
    span: int | None = None,
    cached: bool = False,
) -> Plan:
    """The operands may be mere shapes. `cached` says that the keys are a cache."""
    q, k, _, visibility, scoring = operands
    table = _BACKENDS_FOR_A_CACHE if cached else _BACKENDS
    return Plan(choose(op, "attention", table, implementation, q, k, visibility, scoring), span)


def attend(op: str, implementation: Implementation | None, *operands: Any, **hints: Any) -> Array:
    q, k = operands[:2]
    settled = plan(op, implementation, operands, **hints)
    return _attend(*operands, plan=settled) if q.size and k.size else jnp.zeros_like(q)


def _forward(*operands: Any, plan: Plan) -> tuple[Array, tuple[Any, ...]]:
    out, lse = plan.forward(*operands)
    return out, (*operands, out, lse)


def _backward(saved: tuple[Any, ...], g: Array, *, plan: Plan) -> tuple[Any, ...]:
    dq, dk, dv, dscoring = plan.backward(*saved, g)
    return dq, dk, dv, None, dscoring


_attend = define_op(_forward, _backward)
