"""The one differentiable attention, and the checks that every op built on it makes."""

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
    choose(op, implementation, lambda: "is not built yet")
    if not q.size or not k.size:
        return jnp.zeros_like(q)
    return _attend(q, k, v, visibility, scoring, span=span)


def _forward(*operands: Any, span: int | None) -> tuple[Array, tuple[Any, ...]]:
    out, lse = _xla.forward(*operands, span=span)
    return out, (*operands, out, lse)


def _backward(saved: tuple[Any, ...], g: Array, *, span: int | None) -> tuple[Any, ...]:
    dq, dk, dv, dscoring = _xla.backward(*saved, g, span=span)
    return dq, dk, dv, None, dscoring


_attend = define_op(_forward, _backward)
