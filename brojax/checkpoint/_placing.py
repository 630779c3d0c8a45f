"""Reads weights onto their devices, one at a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from brojax.checkpoint._pieces import Weight, region
from brojax.checkpoint._tensors import Stored, may_overflow
from brojax.sharding import weight_sharding


def fill(
    weights: Sequence[Weight],
    stored: Mapping[str, Stored],
    mesh: jax.sharding.Mesh | None = None,
    dtype: Callable[[Weight], Any] = lambda weight: weight.variable.dtype,
) -> None:
    """Set each variable. It keeps its sharding, and an abstract one with none is put on `mesh`."""
    distinct: dict[int, Weight] = {}
    for weight in weights:
        first = distinct.setdefault(id(weight.variable), weight)
        if first is not weight and not _are_equal(first, weight, stored):
            raise ValueError(
                f"{weight.pieces[0].name} differs from {first.pieces[0].name} in the file, and "
                "the module has one weight for both"
            )
        may_fail = any(may_overflow(stored[p.name].dtype, dtype(weight)) for p in weight.pieces)
        if may_fail and not is_abstract(weight.variable):  # Fail before a weight has been replaced.
            weight.assemble(stored, dtype(weight), region(weight.variable.shape))
    # Largest first: the spare copies of a tensor then fit in the room of those yet to come.
    ordered = sorted(distinct.values(), key=lambda weight: -math.prod(weight.variable.shape))
    for weight, sharding in [(weight, _sharding(weight, mesh)) for weight in ordered]:
        weight.variable.set_value(_read(weight, stored, dtype(weight), sharding))


def is_abstract(variable: Any) -> bool:
    return isinstance(variable.get_value(), jax.ShapeDtypeStruct | jax.core.Tracer)


def _sharding(weight: Weight, mesh: jax.sharding.Mesh | None) -> Any:
    value = weight.variable.get_value()
    if not is_abstract(weight.variable):
        return value.sharding if getattr(value, "committed", False) else None
    own = value.sharding if isinstance(value, jax.ShapeDtypeStruct) else None
    # Inside jax.set_mesh, nnx.eval_shape gives every weight a sharding on the abstract mesh.
    if own is not None and not isinstance(getattr(own, "mesh", None), jax.sharding.AbstractMesh):
        return own
    if own is not None and any(own.spec):
        if mesh is None or mesh.shape != own.mesh.shape:
            raise ValueError(
                f"{weight.path} is to be split over a mesh of {dict(own.mesh.shape)}; load it "
                "inside jax.set_mesh with that mesh"
            )
        return jax.NamedSharding(mesh, own.spec)
    return None if mesh is None else weight_sharding(value.shape, mesh, weight.variable)


def _read(weight: Weight, stored: Mapping[str, Stored], dtype: Any, sharding: Any) -> jax.Array:
    shape = weight.variable.shape
    if sharding is None:
        return jax.block_until_ready(jax.device_put(weight.assemble(stored, dtype, region(shape))))
    read = functools.cache(functools.partial(weight.assemble, stored, dtype))  # Replicas share it.
    array = jax.make_array_from_callback(shape, sharding, lambda at: read(region(shape, at or ())))
    return jax.block_until_ready(array)


def _are_equal(one: Weight, other: Weight, stored: Mapping[str, Stored]) -> bool:
    a, b = (x.assemble(stored, x.variable.dtype, region(x.variable.shape)) for x in (one, other))
    return np.array_equal(a, b, equal_nan=True)
