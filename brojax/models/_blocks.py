"""How a model runs its repeated blocks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

# Inside `with rematerializing(True):` a block saves only its inputs for the backward pass.
rematerializing = jax.make_user_context(default_value=False)


def run_block(method: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a method of a block, on arrays. Blocks of one shape are traced only once."""
    return _run(method.__func__, method.__self__, args, kwargs)  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def _run(function: Callable[..., Result], block: Any, args: Any, kwargs: Any) -> Result:
    if rematerializing.value:
        function = jax.checkpoint(function)
    return function(block, *args, **kwargs)
