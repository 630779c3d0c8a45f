"""How a model runs its repeated blocks."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from brojax._compat import COMPILED_ONCE
from brojax._target import target
from brojax.nn import KVCache
from brojax.sharding import gathered, is_variable, split, split_by_rows, weights_are_split

Result = TypeVar("Result")

# Inside `with rematerializing(True):` a block saves only its inputs for the backward pass.
rematerializing = jax.make_user_context(default_value=False)


def run_block(block: Callable[..., Result], x: jax.Array, *args: Any) -> Result:
    """`block(x, *args)`, for a module or a method of one, on arrays or pytrees of them.

    Blocks of one shape are traced only once. Under `train(remat=True)` the block is recomputed in
    the backward pass, and on a mesh it gathers its weights only while it runs. It may update its
    variables, as dropout and batch norm do, but may not add any.
    """
    method: Any = block if inspect.ismethod(block) else block.__call__  # type: ignore[operator]
    graph, state = nnx.split(method.__self__)
    # A block that is compiled on its own cannot write into its operands, so it would copy a cache.
    has_cache = any(map(_is_cache, jax.tree.leaves(args, _is_cache)))
    is_alone = target().is_cpu and target().devices == 1  # XLA cannot partition such a block.
    run = _run_compiled_once if is_alone and not has_cache else _run_inlined
    result, changes = run(method.__func__, graph, state, split_by_rows(x), *args)
    for index, value in changes.items():
        _variables(state)[index].set_raw_value(value)
    return result


def _run(function: Callable[..., Any], graph: Any, state: Any, x: jax.Array, *args: Any) -> Any:
    """The block's result, and the values that it gave its variables, by their index."""

    def run(state: Any, *args: Any) -> tuple[Any, dict[int, Any]]:
        state = gathered(state)
        before = [variable.get_raw_value() for variable in _variables(state)]
        result = function(block := nnx.merge(graph, state), *args)
        after = [variable.get_raw_value() for variable in _variables(nnx.state(block))]
        if len(after) != len(before):
            raise ValueError(
                f"run_block: {type(block).__name__} adds a variable as it runs; return that "
                "value from the block"
            )
        return result, {i: value for i, value in enumerate(after) if value is not before[i]}

    if weights_are_split():
        # Or XLA gathers all blocks' weights before the first runs, and keeps them for the backward.
        state, x = _at_once((state, x))
        state = split(state)
    return (jax.checkpoint(run) if rematerializing.value else run)(state, x, *args)


_run_inlined = jax.jit(_run, static_argnums=(0, 1))
_run_compiled_once = jax.jit(_run, static_argnums=(0, 1), **COMPILED_ONCE)


def _variables(state: Any) -> list[nnx.Variable]:
    return list(filter(is_variable, jax.tree.leaves(state, is_variable)))


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


@jax.custom_jvp
def _at_once(arrays: Any) -> Any:
    """No array is used before all are ready. A frozen weight stays without a gradient."""
    return jax.lax.optimization_barrier(arrays)


_at_once.defjvp(lambda arrays, tangents: (_at_once(*arrays), *tangents), symbolic_zeros=True)
