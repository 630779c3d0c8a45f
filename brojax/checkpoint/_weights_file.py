"""The arrays of any NNX module, as one safetensors file."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from brojax._disk import local_path
from brojax.checkpoint._atomic import replacing_file
from brojax.checkpoint._folder import Source
from brojax.checkpoint._tensors import converted, read_headers, require_same_tensors, write_tensors
from brojax.sharding._hosts import write_once

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def save_weights(module: nnx.Module, file: Source) -> None:
    """Write each variable and array attribute as it is, under its path, such as `layers.0.kernel`.

    Random-number state is left out. An earlier file is replaced in one step.
    """
    file = local_path(file)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; save_weights needs the path of a file")
    arrays = {name: array for name, _, array in _arrays(module)}

    def write(values: Iterator[np.ndarray]) -> None:
        with replacing_file(file) as partial:
            write_tensors(dict(zip(arrays, values, strict=True)), partial)

    write_once(write, list(arrays.values()))


def load_weights(module: nnx.Module, file: Source) -> None:
    """Fill `module`, which may be abstract, from what `save_weights` wrote.

    Each array keeps its dtype and its devices. If a name or a shape differs, none changes.
    """
    file = local_path(file)
    stored, arrays = read_headers([file]), list(_arrays(module))
    require_same_tensors(file, stored, {name: array for name, _, array in arrays})
    while arrays:  # Each old array is freed as its successor arrives.
        name, path, old = arrays.pop()
        value = converted(name, stored[name].read(), old.dtype)
        if isinstance(old, jax.core.Tracer):
            # nnx.eval_shape leaves an array that is in no variable as a static tracer.
            new = nnx.data(jax.device_put(value))
        else:
            new = jax.device_put(value, old.sharding if getattr(old, "committed", False) else None)
        nnx.update(module, nnx.from_flat_state({path: new}))


def _arrays(module: nnx.Module) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, path and value of each variable, and of each attribute that is an array."""
    nodes = dict(nnx.iter_graph(module))
    for path, value in nodes.items():
        if isinstance(value, nnx.Variable):
            value = None if isinstance(value, nnx.RngState) else value.get_value()
        elif not (isinstance(value, _ARRAYS) and isinstance(nodes[path[:-1]], nnx.Pytree)):
            continue
        if value is None:
            continue
        array = value if hasattr(value, "dtype") else jnp.asarray(value)
        if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            yield ".".join(map(str, path)), path, array
