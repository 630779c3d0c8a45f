"""What the ops share on the way to the core: checks of their options, and one trace."""

from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from brojax.ops._checks import Checks
from brojax.ops._implementation import Implementation
from brojax.sharding import on_auto_axes

Scale = float | Float[Array, ""] | None


def checked_heads(check: Checks, name: str, **per_head: Array | None) -> dict[str, Any]:
    """Check the heads of the keys called `name`, and the options that have one entry for each."""
    heads, key_heads = check.sizes["H"], check.sizes["Hkv"]
    divides = heads % key_heads == 0 if key_heads else heads == 0
    check.require(divides, name, f"has {key_heads} heads", f"a number that divides q's {heads}")
    for option, x in per_head.items():
        check.floats(option, x, "H")
    return per_head


def checked_options(
    check: Checks, scale: Scale, implementation: Implementation | None, **others: Any
) -> dict[str, Any]:
    """Check the options that several ops take, and return them all by name."""
    check.shape("scale", scale, "")
    check.one_of("implementation", implementation, (*get_args(Implementation), None))
    if (window := others.get("window")) is not None:
        holds = isinstance(window, int | np.integer) and window >= 1
        check.require(holds, "window", f"is {window}", "to be an int >= 1")
        others["window"] = int(window)
    if (softcap := others.get("softcap")) is not None:
        check.positive("softcap", softcap)
        others["softcap"] = float(softcap)
    return {"scale": scale, "implementation": implementation, **others}


def fold_scale(x: Array, scale: Scale) -> tuple[Array, float]:
    """Return x, which is q or k, and a static scale. An array, perhaps learned, goes into x."""
    if isinstance(scale, jax.Array):
        return (x * scale.astype(jnp.float32)).astype(x.dtype), 1.0
    return x, max(x.shape[-1], 1) ** -0.5 if scale is None else float(scale)


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function`, so that a model's layers share one trace, and let it work on any mesh.

    Its keyword arguments are static, unless they are arrays.
    """

    def on_any_mesh(static: tuple[tuple[str, Any], ...], operands: Any, arrays: Any) -> Any:
        def bound(operands: Any, arrays: Any) -> Any:
            return function(*operands, **arrays, **dict(static))

        return on_auto_axes(bound, operands, arrays, like=operands[0])

    on_any_mesh.__name__ = function.__name__.lstrip("_")  # As a profile shows it.
    jitted = jax.jit(on_any_mesh, static_argnums=0)

    def call(*operands: Any, **options: Any) -> Any:
        arrays = {name: x for name, x in options.items() if isinstance(x, jax.Array | np.ndarray)}
        static = tuple(option for option in options.items() if option[0] not in arrays)
        return jitted(static, operands, arrays)

    return call
