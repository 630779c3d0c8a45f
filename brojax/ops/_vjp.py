"""Turns a forward and its backward into a differentiable op."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from brojax._target import holding, target
from brojax.ops._forward_mode import reverse_only
from brojax.sharding import on_auto_axes, vary_like

# What `use_implementation` was given. It is part of jit's cache key.
preference = jax.make_user_context(default_value=None)


def is_autodiff() -> bool:
    """Whether JAX differentiates the ops' forwards, in place of calling their backwards."""
    return preference.value == "autodiff"


def define_op(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., tuple[Any, ...]],
    *,
    constants: Collection[int] = (),
    sharded_like: int = 0,
) -> Callable[..., Any]:
    """Return `op(*operands, **options)`, a `jax.custom_vjp` that works on any mesh.

    Operands are arrays, pytrees of arrays or None. Options are static. Both functions are traced
    for the target of the call, though JAX may trace them later.

    JAX differentiates the forward under `"autodiff"`, and both functions for a second derivative.
    So the forward's own derivative must be what the backward says, at ties and masks too.

    Args:
        forward: `forward(*operands, **options)` returns `(result, saved)`.
        backward: `backward(saved, g, **options)` returns one gradient for each operand, or None
            for a constant. Each is cast to its operand's dtype, and dropped if that is None.
        constants: the operands that hold floats and yet get no derivative.
        sharded_like: the operand whose leading axes the result shares. Of a pytree, its first leaf.
    """

    def op(*operands: Any, **options: Any) -> Any:
        operands = jax.tree.map(jnp.asarray, operands)
        operands = tuple(
            lax.stop_gradient(x) if i in constants else x for i, x in enumerate(operands)
        )
        dtypes = jax.tree.map(lambda x: x.dtype, operands)
        called_for = target()

        def with_saved(*operands: Any) -> tuple[Any, Any]:
            with holding(called_for):
                return forward(*operands, **options)

        def gradients(saved: Any, g: Any) -> tuple[Any, ...]:
            with holding(called_for):
                grads = backward(saved, g, **options)
            return tuple(map(_cast, grads, dtypes))

        def result(*operands: Any) -> Any:
            return with_saved(*operands)[0]

        def joined(*operands: Any) -> Any:
            pair = jax.custom_vjp(result)
            pair.defvjp(with_saved, gradients)
            return pair(*reverse_only(operands))

        function = result if is_autodiff() else joined
        like = jax.tree.leaves(operands[sharded_like])[0]
        return on_auto_axes(function, *vary_like(operands, operands), like=like)

    return op


def differentiated_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, which JAX cannot differentiate. Where it has to, it takes `plain`, which is equal."""

    def call(*operands: Any) -> Any:
        called_for = target()

        def with_tangents(primals: Any, tangents: Any) -> Any:
            with holding(called_for), preference("autodiff"):
                return jax.jvp(plain, primals, tangents)

        function = jax.custom_jvp(lambda *operands: fast(*operands))
        function.defjvp(with_tangents)
        return (plain if is_autodiff() else function)(*operands)

    return call


@jax.custom_jvp
def straight_through(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivatives of x."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def recomputed(step: Callable[..., Any]) -> Callable[..., Any]:
    """A step of a forward's loop, of which JAX's own backward is to save only the inputs."""
    return jax.checkpoint(step, prevent_cse=False) if is_autodiff() else step


def widen(x: ArrayLike) -> jax.Array:
    """x in float32, which is what every op computes in."""
    return jnp.asarray(x, jnp.float32)


def sum_to_shape(g: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Sum in float32 over the axes that broadcasting added to an operand of this shape."""
    extra = g.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return g.sum(axes, dtype=jnp.float32).reshape(shape)


def _cast(grad: Any, dtype: Any) -> Any:
    if grad is None or dtype is None:
        return None
    return jax.tree.map(lambda x, dtype: x.astype(dtype), grad, dtype)
