"""The one differentiable attention, and the checks that every op built on it makes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brojax._attention_spec import Scoring, Visibility
from brojax.ops._attention import _xla
from brojax.ops._checks import Checks
from brojax.ops._implementation import Implementation, choose
from brojax.ops._mesh import on_auto_axes
from brojax.ops._vjp import define_op

Scale = float | Float[Array, ""] | None


def check_heads(check: Checks, name: str) -> None:
    heads, key_heads = check.sizes["H"], check.sizes["Hkv"]
    divides = heads % key_heads == 0 if key_heads else heads == 0
    check.require(divides, name, f"has {key_heads} heads", f"a number that divides q's {heads}")


def fold_scale(q: Array, scale: Scale) -> tuple[Array, float]:
    """Return q and a static scale. A scale that is an array, perhaps a learned one, goes into q."""
    if isinstance(scale, jax.Array):
        return (q * scale.astype(jnp.float32)).astype(q.dtype), 1.0
    return q, max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function(*arrays, **static)`, so that a model's layers share one trace, on any mesh."""

    @functools.wraps(function)
    def on_any_mesh(options: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
        bound = functools.partial(function, **dict(options))
        return on_auto_axes(bound, *operands, like=operands[0])

    del on_any_mesh.__wrapped__
    jitted = jax.jit(on_any_mesh, static_argnums=0)
    return lambda *operands, **options: jitted(tuple(options.items()), *operands)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one call runs in each direction. It is settled early, as the backward is traced late."""

    span: int | None

    def forward(self, *operands: Any) -> tuple[Array, Array]:
        return _xla.forward(*operands, span=self.span)

    def backward(self, *operands: Any) -> tuple[Array, Array, Array, Scoring]:
        return _xla.backward(*operands, span=self.span)


def plan(
    op: str,
    implementation: Implementation | None,
    operands: Callable[[], tuple[Any, ...]],
    span: int | None = None,
) -> Plan:
    choose(op, implementation, lambda: "is not built yet")
    return Plan(span)


def attend(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hkv D"],
    v: Float[Array, "B S Hkv D"],
    visibility: Visibility,
    scoring: Scoring,
    *,
    op: str,
    implementation: Implementation | None,
    span: int | None = None,
) -> Float[Array, "B T H D"]:
    operands = (q, k, v, visibility, scoring)
    settled = plan(op, implementation, lambda: operands, span)
    return _attend(*operands, plan=settled) if q.size and k.size else jnp.zeros_like(q)


def _forward(*operands: Any, plan: Plan) -> tuple[Array, tuple[Any, ...]]:
    out, lse = plan.forward(*operands)
    return out, (*operands, out, lse)


def _backward(saved: tuple[Any, ...], g: Array, *, plan: Plan) -> tuple[Any, ...]:
    dq, dk, dv, dscoring = plan.backward(*saved, g)
    return dq, dk, dv, None, dscoring


_attend = define_op(_forward, _backward)
