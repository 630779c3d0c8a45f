"""Where weights and activations lie on a mesh."""

import math
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

Tree = TypeVar("Tree")

BATCH_AXES = ("data", "fsdp")

# A layer names its weight's axes, as in `nnx.Param(kernel, axes=("features", "heads"))`. These are
# the mesh axes that may split each. One that is named None stays whole.
_MESH_AXES = {
    "experts": ("expert", "fsdp"),
    "vocabulary": ("tensor", "fsdp"),
    "heads": ("tensor", "fsdp"),
    "hidden": ("tensor", "fsdp"),  # Inside an MLP.
    "features": ("fsdp",),
}


def weight_sharding(
    shape: tuple[int, ...], mesh: Mesh | AbstractMesh, weight: Any = None
) -> jax.NamedSharding:
    """As Flax's `out_sharding` of the weight says, or else by the names of its axes.

    Each mesh axis splits the first axis that it may split and divides: the parts of a first axis
    are gathered without a transpose. A weight with no names is split by `fsdp` alone.
    """
    metadata = weight.get_metadata() if is_variable(weight) else {}
    if metadata.get("out_sharding") is not None:
        stated: Any = nnx.get_partition_spec(weight).get_raw_value()
        spec = stated.spec if isinstance(stated, jax.NamedSharding) else stated
        usable = (_usable(axes, size, mesh) for axes, size in zip(spec, shape, strict=False))
        return jax.NamedSharding(mesh, jax.P(*usable))
    names = metadata.get("axes")
    if not isinstance(names, tuple) or len(names) != len(shape):  # As when vmap stacks layers.
        names = ("features",) * len(shape)
    # Explicit axes refuse a product over a split axis, and only `fsdp` is gathered before use.
    free = [axis for axis in mesh.axis_names if axis == "fsdp" or axis in mesh.auto_axes]
    spec = []
    for name, size in zip(names, shape, strict=True):
        taken = []
        for axis in _MESH_AXES.get(name, ()):
            if axis in free and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0:
                size //= mesh.shape[axis]
                taken.append(free.pop(free.index(axis)))
        spec.append(tuple(taken) or None)
    return jax.NamedSharding(mesh, jax.P(*spec))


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
    axes = (mesh := jax.sharding.get_abstract_mesh()).auto_axes
    return "fsdp" in axes and mesh.shape["fsdp"] > 1 and set(axes) <= set(BATCH_AXES)


def split(weights: Tree) -> Tree:
    """Hold each weight to its usual split, on the context's mesh."""
    mesh = jax.sharding.get_abstract_mesh()

    def shardings(node: Any) -> Any:
        weight = node if is_variable(node) else None
        return jax.tree.map(lambda x: weight_sharding(x.shape, mesh, weight), node)

    wanted = jax.tree.map(shardings, weights, is_leaf=is_variable)
    return jax.lax.with_sharding_constraint(weights, wanted)


def gathered(weights: Tree) -> Tree:
    """Give every device all of each weight, or XLA may split the activations to match one."""
    return jax.lax.with_sharding_constraint(weights, jax.P()) if weights_are_split() else weights


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _usable(axes: Any, size: int, mesh: Mesh | AbstractMesh) -> tuple[str, ...] | None:
    """A weight that was annotated for another mesh is repeated where that split cannot be made."""
    named = axes if isinstance(axes, tuple) else (axes,)
    present = tuple(axis for axis in named if axis in mesh.axis_names)
    return present if present and size % math.prod(mesh.shape[x] for x in present) == 0 else None
