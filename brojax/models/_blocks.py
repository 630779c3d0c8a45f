"""How a model runs its repeated blocks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from brojax.nn._sharding import gathered, split_by_rows

Result = TypeVar("Result")

# Inside `with rematerializing(True):` a block saves only its inputs for the backward pass.
rematerializing = jax.make_user_context(default_value=False)


def run_block(method: Callable[..., Result], x: jax.Array, *args: Any) -> Result:
    """Call a method of a block, on arrays. Blocks of one shape are traced only once."""
    return _run(method.__func__, method.__self__, split_by_rows(x), *args)  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def _run(function: Callable[..., Result], block: Any, *args: Any) -> Result:
    def run(block: Any, *args: Any) -> Result:
        return function(gathered(block), *args)

    # Only the split weights are saved, so a device holds about one whole block at a time.
    return (jax.checkpoint(run) if rematerializing.value else run)(block, *args)
