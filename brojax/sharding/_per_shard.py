"""Runs a kernel, or a loop over tiles, on each device's share of the batch and heads.

The compiler can split neither, so without this it gathers every operand on every device.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh

from brojax.sharding._axes import BATCH_AXES
from brojax.sharding._backward import vary_like


def per_shard(function: Callable[..., Any], *operands: Any, axes: tuple, result_axes: Any) -> Any:
    """Call `function(*operands)`, inside `shard_map` if the operands or the context have a mesh.

    `axes` and `result_axes` are pytree prefixes of strings that mark the leading axes: `b` for
    batch, `h` for heads and `.` for others, so `"b.h"` suits [B, T, H, D]. An operand's axis of
    size 1 is broadcast if it is marked with a capital.
    """
    arrays = jax.tree.leaves(operands)
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return function(*operands)
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not free:
        return vary_like(function(*operands), arrays)

    marks = jax.tree.map(_without_broadcasts, jax.tree.broadcast(axes, operands), operands)
    sizes = {"b": 0, "h": 0}
    for mark, x in zip(jax.tree.leaves(marks), arrays, strict=True):
        for letter, size in zip(mark, x.shape, strict=False):
            sizes[letter] = math.gcd(sizes.get(letter, 0), size)
    split = _assign(mesh, free, sizes)

    def spec(mark: str, among: Any = free) -> jax.P:
        return jax.P(*(tuple(n for n in split.get(c, ()) if n in among) or None for c in mark))

    def sharded(*operands: Any) -> Any:
        if mesh.explicit_axes:
            wanted = jax.tree.map(lambda mark: spec(mark, mesh.explicit_axes), marks)
            operands = jax.sharding.reshard(operands, wanted)
        return jax.shard_map(
            function,
            in_specs=jax.tree.map(spec, marks),
            out_specs=jax.tree.map(spec, result_axes),
            axis_names=frozenset(free),
            check_vma=False,
        )(*operands)

    with jax.sharding.use_abstract_mesh(mesh):
        return vary_like(jax.jit(sharded)(*operands), arrays)


def _without_broadcasts(mark: str, x: jax.Array) -> str:
    pairs = zip(mark, x.shape, strict=False)
    return "".join("." if c.isupper() and size == 1 else c.lower() for c, size in pairs)


def _assign(mesh: AbstractMesh, names: list[str], sizes: dict[str, int]) -> dict[str, list[str]]:
    """Give each mesh axis to the batch or the heads. One that divides neither repeats the work."""
    split: dict[str, list[str]] = {"b": [], "h": []}
    for name in names:
        for letter in "bh" if name in BATCH_AXES else "hb":
            if sizes[letter] and sizes[letter] % mesh.shape[name] == 0:
                split[letter].append(name)
                sizes[letter] //= mesh.shape[name]
                break
    return split
