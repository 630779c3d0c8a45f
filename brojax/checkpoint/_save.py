"""Writes a model as a Hugging Face folder."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from brojax._disk import local_path
from brojax.checkpoint._atomic import complete_replacement, replacing_files
from brojax.checkpoint._companions import (
    Files,
    as_json,
    config_at,
    config_in,
    files_to_save,
    holds,
    origin_with,
    sparing_others,
    standard_files,
    tokenizer_files,
    write_files,
)
from brojax.checkpoint._folder import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    WEIGHTS,
    Source,
    companion_files,
    shard_files,
)
from brojax.checkpoint._load import float_type
from brojax.checkpoint._names import Weight, weights_on_disk
from brojax.checkpoint._tensors import (
    converted,
    is_float,
    main_dtype,
    require_same_tensors,
    write_tensors,
)
from brojax.models._pretrained import Origin, Pretrained
from brojax.models._registry import config_of
from brojax.models._settings import Settings
from brojax.sharding._hosts import write_once

SHARD_BYTES = 4_000_000_000  # One shard at a time is held on the host.


def save(
    model: Any, folder: Source, *, dtype: DTypeLike | None = None, processor: Any = None
) -> None:
    """Write a folder that `load` and transformers read, in the layout that was loaded.

    It holds the weights, in `dtype` or as the model holds them, the config, and the tokenizer and
    processor files: those that came with the model, or those of `processor` as it is now. A model
    with weights that its config cannot describe, such as a further head, is refused.

    An earlier model in the folder is replaced in one step, and other files stay. If the model lies
    on several hosts, each calls this, and the first writes.
    """
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"save takes a models.Pretrained, as load gives, and got a {type(model).__name__}; "
            "save_weights takes any module"
        )
    folder, dtype = local_path(folder), float_type("dtype", dtype)
    weights = weights_on_disk(model, model._origin.tensor_names)
    origin = origin_with(model, processor)
    if origin.file(CONFIG) is None:
        origin = dataclasses.replace(origin, files=((CONFIG, as_json(config_of(model))),))
    files = files_to_save(origin)
    config = config_in(files)
    model._describe(config)
    _require_loadable(model, config, weights)
    written = np.dtype(dtype).name if dtype else main_dtype(w.variable for w in weights)
    if written != origin.dtype:
        config = _with_dtype(config, written)
    if config != config_in(files):
        files[CONFIG] = as_json(config)
    write = functools.partial(_write_folder, folder, origin, files, weights, dtype)
    write_once(write, [weight.variable.get_value() for weight in weights])
    if (folder / ADAPTER_CONFIG).exists():
        warnings.warn(
            f"{folder} holds an adapter too, which transformers adds to the model; if it has been "
            "merged, it then counts twice, so give it a folder of its own",
            stacklevel=2,
        )


def _require_loadable(model: Pretrained, config: dict[str, Any], weights: list[Weight]) -> None:
    """Hold the tensors to the test that `load` will put them to."""
    tensors = (pair for weight in weights for pair in weight.templates())
    found: dict[str, Any] = {name: tensor for name, tensor in tensors if not model._carries(name)}
    placed = {id(weight.variable) for weight in weights}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param) and id(node) not in placed:  # As in a list or a dict.
            found[".".join(map(str, path))] = node
    outline = _outline(type(model), model._read_config(Settings(config)))
    expected = dict(t for weight in weights_on_disk(outline, found) for t in weight.templates())
    try:
        require_same_tensors("the folder", found, expected)
    except ValueError as error:
        raise ValueError(
            f"save: the weights are no longer those that {CONFIG} describes, so load would refuse "
            f"them ({error}); write this model with save_weights"
        ) from None


@functools.lru_cache(8)
def _outline(cls: Any, config: Any) -> Pretrained:
    types = {"dtype": jnp.float32, "param_dtype": jnp.float32}
    return nnx.eval_shape(lambda: cls(config, **types, rngs=nnx.Rngs(0)))


def _write_folder(
    folder: Path,
    origin: Origin,
    files: Files,
    weights: list[Weight],
    dtype: Any,
    values: Iterator[np.ndarray],
) -> None:
    parts = list(_shards(weights, dtype))
    shards = {f"model-{i:05}-of-{len(parts):05}.safetensors": s for i, s in enumerate(parts, 1)}
    names = [WEIGHTS] if len(shards) == 1 else [INDEX, *shards]
    complete_replacement(folder)
    own, outdated = _earlier_model(folder, origin, files)
    # A stray file of weights would be loaded instead of the shards.
    files = sparing_others(folder, files, [WEIGHTS, *names], own, origin)
    with replacing_files(folder, outdated) as staging:
        write_files(files, staging)
        if len(shards) == 1:
            write_tensors(_tensors(weights, values, dtype), staging / WEIGHTS)
        else:
            _write_shards(shards, values, dtype, staging)


def _earlier_model(folder: Path, origin: Origin, files: Files) -> tuple[set[str], set[str]]:
    """The files in `folder` that a save may replace, and those of them that must not stay."""
    theirs, came_with = config_at(folder / CONFIG), dict(origin.files)
    is_same = _with_dtype(theirs, "any") == _with_dtype(config_in(came_with), "any")
    if "model_type" not in theirs or not any((folder / x).exists() for x in (WEIGHTS, INDEX)):
        return {CONFIG} if is_same else set(), set()
    weights = {WEIGHTS, INDEX, *(shard_files(folder) if (folder / INDEX).exists() else ())}
    companions = standard_files(companion_files(folder))
    own, tokenizer = weights | companions, tokenizer_files(companions)

    # What is left of another model or tokenizer would silently be taken for this one's.
    if not is_same and files.keys() - {CONFIG}:
        return own, own
    ours = {name: files[name] for name in tokenizer_files(files)}
    is_new = origin.has_new_files or ours != {n: came_with[n] for n in tokenizer_files(came_with)}
    differs = any(not holds(folder / name, ours[name]) for name in tokenizer & ours.keys())
    return own, weights | (tokenizer if ours and (is_new or differs) else set())


def _write_shards(
    shards: dict[str, list[Weight]], values: Iterator[np.ndarray], dtype: Any, folder: Path
) -> None:
    weight_map: dict[str, str] = {}
    for file, shard in shards.items():
        write_tensors(_tensors(shard, values, dtype), folder / file)
        weight_map |= {name: file for weight in shard for name, _ in weight.templates()}
    size = sum(_bytes(weight, dtype) for shard in shards.values() for weight in shard)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / INDEX).write_bytes(as_json(index))


def _shards(weights: list[Weight], dtype: Any) -> Iterator[list[Weight]]:
    shard: list[Weight] = []
    filled = 0
    for weight in weights:
        size = _bytes(weight, dtype)
        if shard and filled + size > SHARD_BYTES:
            yield shard
            shard, filled = [], 0
        shard.append(weight)
        filled += size
    yield shard


def _written_type(weight: Weight, dtype: Any) -> np.dtype:
    return np.dtype(dtype if dtype and is_float(weight.variable.dtype) else weight.variable.dtype)


def _bytes(weight: Weight, dtype: Any) -> int:
    return sum(t.size for _, t in weight.templates()) * _written_type(weight, dtype).itemsize


def _tensors(
    weights: list[Weight], values: Iterator[np.ndarray], dtype: Any
) -> dict[str, np.ndarray]:
    return {
        name: converted(name, tensor, _written_type(weight, dtype))
        for weight in weights
        for name, tensor in weight.tensors(next(values))
    }


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype under whichever spellings, and at whichever levels, the config has it."""
    config = copy.deepcopy(config)
    sections = [config, *(value for key, value in config.items() if key.endswith("_config"))]
    places = [
        (section, key)
        for section in sections
        for key in ("dtype", "torch_dtype")
        if isinstance(section, dict) and section.get(key)
    ]
    for section, key in places or [(config, "dtype")]:
        section[key] = dtype
    return config
