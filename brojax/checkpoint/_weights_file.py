"""The arrays of any NNX module, to and from safetensors."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from brojax._disk import local_path
from brojax.checkpoint._atomic import replacing_file
from brojax.checkpoint._folder import (
    CONFIG,
    INDEX,
    PICKLES,
    Source,
    fetch_weights,
    locate,
    weight_files,
)
from brojax.checkpoint._laying_out import laid_out
from brojax.checkpoint._mismatch import Mismatch, compare, listed
from brojax.checkpoint._pieces import Weight, outline, tensors
from brojax.checkpoint._placing import fill, is_abstract
from brojax.checkpoint._rename import Rename
from brojax.checkpoint._tensors import read_headers, write_tensors
from brojax.checkpoint._torch import is_bookkeeping
from brojax.checkpoint._variables import Found, variables
from brojax.sharding._hosts import write_once

_MOST_LINES = 10  # Of each kind, in an error.


def save_weights(
    module: nnx.Module,
    file: Source,
    *,
    layout: Literal["flax", "torch"] = "flax",
    rename: Rename | None = None,
) -> None:
    """Write each variable and array attribute to one safetensors file, replaced in one step.

    `layout` and `rename` are those of `load_weights`. Random-number state is left out.
    """
    file = local_path(file)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; save_weights needs the path of a file")
    weights = laid_out(variables(module, layout), rename, check=True)
    if layout == "flax":  # It holds a shared variable once, and PyTorch under each of its names.
        first = {id(w.variable): w.path for w in sorted(weights, key=lambda w: w.path)[::-1]}
        weights = [w for w in weights if w.path == first[id(w.variable)] or w.pieces[0].span]
    if empty := _abstract(weights):
        raise ValueError(f"save_weights needs values, and the module has none for {empty}")

    def write(values: Iterator[np.ndarray]) -> None:
        with replacing_file(file) as partial:
            write_tensors(dict(tensors(weights, values)), partial)

    write_once(write, [weight.variable.get_value() for weight in weights])


def load_weights(
    module: nnx.Module,
    file: Source | None = None,
    *,
    source: Source | None = None,
    layout: Literal["flax", "torch"] = "flax",
    rename: Rename | None = None,
    strict: bool = True,
) -> Mismatch:
    """Fill `module`, which may be abstract, one tensor at a time.

    Each array keeps its dtype and its sharding. Inside `jax.set_mesh`, an abstract one without a
    sharding is placed as `load(mesh=...)` would place it.

    Args:
        file: a safetensors file, a folder with or without shards, or a hub id.
        source: another name for `file`.
        layout: with "flax", a tensor's name is its path of attributes, such as `fc.kernel`. With
            "torch", the layers of brojax and of Flax take PyTorch's names and axes: `fc.weight`.
        rename: takes that name to the one in the file. It is a function, or a dict whose keys are
            whole names, dotted parts of names, or prefixes that end in a dot. Either gives a name,
            a `StoredAs`, or a tuple of those for a tensor that the file holds in equal parts. In
            a dict, None leaves a tensor out.
        strict: if a tensor is missing, surplus or misshapen, raise and change nothing. Otherwise
            the weights that fit are loaded.

    Returns:
        The names that are `missing`, `surplus` and `misshapen`. Print it for the reasons.
    """
    if (file is None) == (source is None):
        raise TypeError("load_weights needs one source: a file, a folder or a hub id")
    found = variables(module, layout)
    stored = read_headers(_files(source := source or file or ""))
    weights = laid_out(found, rename, stored, check=True)
    expected = outline(weights)
    if layout == "torch":
        stored = {
            name: x for name, x in stored.items() if name in expected or not is_bookkeeping(x)
        }
    mismatch = compare(stored, expected)
    lines = "".join(f"\n  {line}" for line in mismatch._lines(_MOST_LINES))
    if strict and mismatch:
        options = "rename" if layout == "torch" else 'layout="torch" or rename'
        raise ValueError(
            f"{source} does not fit the module, so nothing was loaded:{lines}\n"
            f"Pass {options} to match the names, or strict=False to load what fits."
        )
    unfit = {*mismatch.missing, *mismatch.misshapen}
    weights = [w for w in weights if not any(piece.name in unfit for piece in w.pieces)]
    mesh = jax.sharding.get_mesh()
    fill(weights, stored, None if mesh.empty else mesh)
    _seed_abstract_streams(module)
    if mismatch and not weights:
        warnings.warn(f"load_weights loaded nothing from {source}:{lines}", stacklevel=2)
    elif empty := _abstract(found):
        warnings.warn(
            f"load_weights left {empty} abstract, without values; build those layers outside "
            "nnx.eval_shape, or load them from another file",
            stacklevel=2,
        )
    return mismatch


def _seed_abstract_streams(module: nnx.Module) -> None:
    """Random state is in no file, and `nnx.eval_shape` leaves it without values."""
    streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream))
    for seed, stream in enumerate(streams):
        if is_abstract(stream.key):
            stream.key.set_value(jax.random.split(jax.random.key(seed), stream.key.shape))
            stream.count.set_value(jnp.zeros(stream.count.shape, stream.count.dtype))


def _abstract(weights: Iterable[Weight | Found]) -> str:
    paths = [weight.path for weight in weights if is_abstract(weight.variable)]
    return listed(paths[:3], paths)


def _files(source: Source) -> list[Path]:
    path = local_path(source)
    is_named_as_a_file = any(map(path.match, ("*.safetensors", *PICKLES)))
    if path.is_file() or (is_named_as_a_file and not path.is_dir()):
        return [path]
    folder = locate(source, patterns=[CONFIG, INDEX])
    fetch_weights(source, folder)
    return [folder / name for name in weight_files(folder)]
