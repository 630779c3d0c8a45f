"""What a hand-written backward needs to work on several devices.

Auto mesh axes need nothing. Explicit axes refuse a sum over a sharded axis, which every parameter
gradient is. Inside `shard_map`, a gradient must vary over the same axes as its operand.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")


def vary_like(tree: Tree, others: Any) -> Tree:
    """Inside `shard_map`, mark `tree` as varying over each axis that one of `others` varies over.

    On an operand, the transpose of this is the sum that a shared parameter's gradient needs. On a
    loop's initial carry, it gives the type that the loop's body returns.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def vary(x: jax.Array) -> jax.Array:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(vary, tree) if axes else tree


def on_auto_axes(function: Callable[..., Tree], *operands: Any, like: Any) -> Tree:
    """Call `function(*operands)`, leaving the sharding of its inner values to the compiler.

    On Explicit axes, a result is split as `like` is along the leading axes that they share.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    like = jax.typeof(like)

    def sharding(result: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        spec = []
        for size, like_size, axes in zip(
            result.shape, like.shape, like.sharding.spec, strict=False
        ):
            if size != like_size:
                break
            spec.append(axes)
        return jax.NamedSharding(mesh, jax.P(*spec))

    def automatic(*operands: Any) -> Tree:
        shardings = jax.tree.map(sharding, shapes)
        return jax.sharding.auto_axes(function, out_sharding=shardings)(*operands)

    def result_shapes(*operands: Any) -> Tree:
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*operands)

    # jit takes the devices from the operands, so no mesh has to be set around the call.
    with jax.sharding.use_abstract_mesh(mesh):
        shapes = jax.eval_shape(result_shapes, *operands)
        return jax.jit(automatic)(*operands)


def _varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
