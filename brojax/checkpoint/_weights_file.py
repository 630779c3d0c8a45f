"""The variables of any NNX module, as one safetensors file."""

from pathlib import Path

import jax
from flax import nnx

from brojax.checkpoint._atomic import complete_replacement, replacing_files
from brojax.checkpoint._folder import Source
from brojax.checkpoint._tensors import read_headers, require_same_tensors, write_tensors


def save_weights(module: nnx.Module, file: Source) -> None:
    """Write each variable as it is held, under its path, such as `layers.0.kernel`.

    Random-number state is left out. An earlier file is replaced in one step.
    """
    file = Path(file).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; save_weights needs the path of a file")
    with replacing_files(file.parent) as staging:
        write_tensors({name: v[...] for name, v in _variables(module).items()}, staging / file.name)


def load_weights(module: nnx.Module, file: Source) -> None:
    """Fill `module`, which may be abstract, from what `save_weights` wrote.

    Each variable keeps its dtype and its devices. If a name or a shape differs, none changes.
    """
    file = Path(file).expanduser()
    complete_replacement(file.parent)
    variables, stored = _variables(module), read_headers([file])
    require_same_tensors(file, stored, variables)
    for name, variable in variables.items():
        value = stored[name].read().astype(variable.dtype, copy=False)
        placed = getattr(variable.get_value(), "committed", False)
        variable.set_value(jax.device_put(value, variable.sharding if placed else None))


def _variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }
