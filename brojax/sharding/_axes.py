"""Where weights and activations lie on a mesh."""

import math
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

Tree = TypeVar("Tree")

BATCH_AXES = ("data", "fsdp")


def weight_sharding(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> jax.NamedSharding:
    """Split the first axis that the mesh's `fsdp` axis divides. With none, repeat the weight.

    The parts of a first axis are gathered without a transpose, and are whole experts.
    """
    parts = mesh.shape.get("fsdp", 1)
    chosen = next((i for i, size in enumerate(shape) if parts > 1 and size % parts == 0), None)
    return jax.NamedSharding(
        mesh, jax.P(*("fsdp" if i == chosen else None for i in range(len(shape))))
    )


def row_spec(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> jax.P:
    """Split the first axis over the whole mesh, or over as much of it as divides that axis."""
    axes = [axis for axis in mesh.auto_axes if axis in BATCH_AXES] if shape else []
    while axes and shape[0] % math.prod(mesh.shape[axis] for axis in axes):
        axes.pop()
    return jax.P(tuple(axes)) if axes else jax.P()


def split_by_rows(x: jax.Array) -> jax.Array:
    """On the context's Auto axes, split x as its batch is split."""
    spec = row_spec(x.shape, jax.sharding.get_abstract_mesh())
    return jax.lax.with_sharding_constraint(x, spec) if spec else x


def weights_are_split() -> bool:
    """Whether the context's mesh is one that splits weights, and leaves the rest to XLA."""
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return "fsdp" in axes and set(axes) <= set(BATCH_AXES)


def split(weights: Tree) -> Tree:
    """Hold each weight to its usual split, on the context's mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    shardings = jax.tree.map(lambda x: weight_sharding(x.shape, mesh), weights)
    return jax.lax.with_sharding_constraint(weights, shardings)


def gathered(weights: Tree) -> Tree:
    """Give every device all of each weight, or XLA may split the activations to match one."""
    return jax.lax.with_sharding_constraint(weights, jax.P()) if weights_are_split() else weights
