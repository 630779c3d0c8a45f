"""Where the trainer keeps weights, optimiser state and batches."""

import contextlib
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, Sharding, make_single_device_sharding

from brojax.nn._sharding import weight_sharding

AXES = ("data", "fsdp")


class Placement:
    """A mesh, or one device. Every array is pinned to it, so that no step compiles anew."""

    def __init__(self, mesh: Mesh | None, weights: Iterable[Any]) -> None:
        held = [x.sharding for x in weights if isinstance(x, jax.Array)]
        meshes: list[Any] = [s.mesh for s in held if isinstance(s, jax.NamedSharding)]
        self.home = meshes[0] if meshes else None
        mesh = self.home if mesh is None else mesh
        self.device = next(iter(held[0].device_set)) if held else jax.local_devices()[0]
        self.mesh = None
        if mesh is not None:
            if not set(mesh.axis_names) <= set(AXES):
                raise ValueError(
                    f"train: the mesh has the axes {mesh.axis_names}; it needs them named data "
                    "(weights repeated) or fsdp (weights split)"
                )
            # On Auto axes any model runs, whether or not it states how its values are split.
            self.mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)

    def active(self) -> AbstractContextManager[Any]:
        """The kernels look for the mesh here."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def sharding(self, weight: Any) -> Sharding:
        if self.mesh is None:
            return make_single_device_sharding(self.device)
        return weight_sharding(weight.shape, self.mesh)

    def constrain(self, weights: Any) -> Any:
        """Under `jit`, split each array as a weight of its shape is split."""
        if self.mesh is None:
            return weights
        return jax.lax.with_sharding_constraint(weights, jax.tree.map(self.sharding, weights))

    def hand_back(self, weight: jax.Array) -> jax.Array:
        """A model that came on Explicit axes goes back to them, for its owner to use there."""
        if self.home is None or not self.home.explicit_axes or weight.is_deleted():
            return weight
        return jax.device_put(weight, weight_sharding(weight.shape, self.home))

    def put_batch(self, batch: Any) -> Any:
        """Split each array by rows over the whole mesh, or as much of it as divides them."""
        if (mesh := self.mesh) is None:
            return batch

        def sharding(array: Any) -> Sharding:
            rows = np.shape(array)[0] if np.ndim(array) else 1
            axes = [axis for axis in AXES if axis in mesh.shape]
            while rows % math.prod(mesh.shape[axis] for axis in axes):
                axes.pop()
            return jax.NamedSharding(mesh, jax.P(tuple(axes)) if axes and rows > 1 else jax.P())

        return jax.device_put(batch, jax.tree.map(sharding, batch))
