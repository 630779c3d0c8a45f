"""Writes a model as a Hugging Face folder."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from brojax._hosts import write_once
from brojax.checkpoint._atomic import complete_replacement, replacing_files
from brojax.checkpoint._folder import (
    CONFIG,
    INDEX,
    WEIGHTS,
    Source,
    companion_files,
    read_json,
    shard_files,
)
from brojax.checkpoint._load import float_type
from brojax.checkpoint._names import Weight, weights_on_disk
from brojax.checkpoint._tensors import is_float, main_dtype, write_tensors
from brojax.models._pretrained import Origin, Pretrained

SHARD_BYTES = 4_000_000_000  # One shard at a time is held on the host.


def save(model: Any, folder: Source, *, dtype: DTypeLike | None = None) -> None:
    """Write a folder that `load` and transformers read, in the layout that was loaded.

    It holds the weights, in `dtype` or as the model holds them, and the config, tokenizer and
    processor files that came with the model. An earlier model in the folder is replaced in one
    step, and other files stay. If the model lies on several hosts, each calls this, and the first
    writes.
    """
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"save takes a model from load or from_config, and got a {type(model).__name__}; "
            "save_weights takes any module"
        )
    folder, dtype = Path(folder).expanduser(), float_type("dtype", dtype)
    weights = weights_on_disk(model, model._origin.tensor_names)
    write = functools.partial(_write_folder, folder, model._origin, weights, dtype)
    write_once(write, [weight.variable.get_value() for weight in weights])


def _write_folder(
    folder: Path, origin: Origin, weights: list[Weight], dtype: Any, values: Iterator[np.ndarray]
) -> None:
    shards = list(_shards(weights, dtype))
    written = np.dtype(dtype).name if dtype else main_dtype(w.variable for w in weights)
    complete_replacement(folder)
    with replacing_files(folder, _outdated_files(folder, origin)) as staging:
        for name, content in origin.files:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
        if written != origin.dtype:
            config = json.loads(origin.file(CONFIG) or "{}")
            _write_json(_with_dtype(config, written), staging / CONFIG)
        if len(shards) == 1:
            write_tensors(_tensors(shards[0], values, dtype), staging / WEIGHTS)
        else:
            _write_shards(shards, values, dtype, staging)


def _outdated_files(folder: Path, origin: Origin) -> list[str]:
    """The files of the model that a save replaces."""
    weights = [WEIGHTS, INDEX, *(shard_files(folder) if (folder / INDEX).exists() else ())]
    brings_companions = any(name != CONFIG for name, _ in origin.files)
    if not (brings_companions and _holds_another_model(folder, origin)):
        return weights
    # Its chat template or its stop ids would silently be taken for this model's.
    return weights + [name for name in companion_files(folder) if "/" not in name]


def _holds_another_model(folder: Path, origin: Origin) -> bool:
    if not any((folder / name).exists() for name in (WEIGHTS, INDEX)):
        return False
    try:
        theirs = read_json(folder / CONFIG)
    except (ValueError, FileNotFoundError):
        return False
    ours = json.loads(origin.file(CONFIG) or "{}")
    return _with_dtype(theirs, "any") != _with_dtype(ours, "any")


def _write_shards(
    shards: list[list[Weight]], values: Iterator[np.ndarray], dtype: Any, folder: Path
) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(_tensors(shard, values, dtype), folder / file)
        weight_map |= {name: file for weight in shard for name, _ in weight.templates()}
    size = sum(_bytes(weight, dtype) for shard in shards for weight in shard)
    _write_json({"metadata": {"total_size": size}, "weight_map": weight_map}, folder / INDEX)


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
        name: tensor.astype(_written_type(weight, dtype), order="C", copy=False)
        for weight in weights
        for name, tensor in weight.tensors(next(values))
    }


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype under whichever spellings, and at whichever levels, the config has it."""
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


def _write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
