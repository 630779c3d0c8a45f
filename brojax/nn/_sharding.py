"""Where weights lie on a mesh."""

import jax


def weight_sharding(shape: tuple[int, ...], mesh: jax.sharding.Mesh) -> jax.NamedSharding:
    """Split the longest axis that the mesh's `fsdp` axis divides. With none, repeat the weight."""
    parts = mesh.shape.get("fsdp", 1)
    divisible = [axis for axis, size in enumerate(shape) if parts > 1 and size % parts == 0]
    split = max(divisible, key=shape.__getitem__, default=None)
    return jax.NamedSharding(
        mesh, jax.P(*("fsdp" if i == split else None for i in range(len(shape))))
    )
