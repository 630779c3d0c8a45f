"""How a model runs its repeated blocks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from brojax.sharding import gathered, split, split_by_rows, weights_are_split

Result = TypeVar("Result")

# Inside `with rematerializing(True):` a block saves only its inputs for the backward pass.
rematerializing = jax.make_user_context(default_value=False)


def run_block(block: Callable[..., Result], x: jax.Array, *args: Any) -> Result:
    """`block(x, *args)`, for a module or a method of one, on arrays or pytrees of them.

    Blocks of one shape are traced only once. Under `train(remat=True)` the block is recomputed in
    the backward pass, and on a mesh it gathers its weights only while it runs.
    """
    method: Any = block if inspect.ismethod(block) else block.__call__  # type: ignore[operator]
    return _run(method.__func__, method.__self__, split_by_rows(x), *args)


@functools.partial(jax.jit, static_argnums=0)
def _run(function: Callable[..., Result], block: Any, x: jax.Array, *args: Any) -> Result:
    def run(block: Any, *args: Any) -> Result:
        return function(gathered(block), *args)

    if weights_are_split():
        # Or XLA gathers all blocks' weights before the first runs, and keeps them for the backward.
        block, x = _at_once((block, x))
        block = split(block)
    return (jax.checkpoint(run) if rematerializing.value else run)(block, x, *args)


@jax.custom_jvp
def _at_once(arrays: Any) -> Any:
    """No array is used before all are ready. A frozen weight stays without a gradient."""
    return jax.lax.optimization_barrier(arrays)


_at_once.defjvp(lambda arrays, tangents: (_at_once(*arrays), *tangents), symbolic_zeros=True)
