"""Saves and loads adapters in the format of the PEFT library."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from brojax._hosts import write_once
from brojax.checkpoint._atomic import complete_replacement, replacing_files
from brojax.checkpoint._folder import Source, read_json
from brojax.checkpoint._names import renamed
from brojax.checkpoint._tensors import read_headers, require_same_tensors, write_tensors
from brojax.models._pretrained import Pretrained
from brojax.models._settings import Settings
from brojax.models.decoder import LanguageModel
from brojax.nn._lora import LoRALinear
from brojax.training._layers import linear_layers
from brojax.training._lora import adapters_of, attach

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Settings that are applied here, that the tensors spell out, or that leave a trained adapter's
# output as it is. Any other must be unset.
_UNDERSTOOD = {
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias",
    "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "auto_mapping", "base_model_name_or_path", "revision", "task_type",
    "inference_mode", "peft_version", "lora_dropout", "megatron_core", "qalora_group_size",
    "eva_config", "runtime_config",
}  # fmt: skip


def save_lora(model: nnx.Module, folder: Source, *, base_model: str | None = None) -> None:
    """Write the adapters, and no other weight, as a folder that `load_lora` and PEFT read.

    `base_model` is the hub id or folder at which PEFT's `AutoPeftModel` classes look for the rest.
    """
    rename = _namings(model)[0]
    adapters = {rename[path]: layer for path, layer in adapters_of(model, "save_lora").items()}
    first = next(iter(adapters.values()))
    writes_text = isinstance(model, LanguageModel)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if writes_text else None,
        "base_model_name_or_path": base_model,
        "r": int(first.rank),
        "lora_alpha": first.alpha,
        "rank_pattern": {name: a.rank for name, a in adapters.items() if a.rank != first.rank},
        "alpha_pattern": {name: a.alpha for name, a in adapters.items() if a.alpha != first.alpha},
        "target_modules": sorted(adapters),
    }
    factors = {
        key: factor[...]
        for name, adapter in adapters.items()
        for key, factor in zip(_keys(name), (adapter.lora_a, adapter.lora_b), strict=True)
    }

    def write(values: Iterator[np.ndarray]) -> None:
        with replacing_files(Path(folder).expanduser()) as staging:
            (staging / CONFIG).write_text(json.dumps(config, indent=2, default=float) + "\n")
            write_tensors({key: next(values).mT for key in factors}, staging / WEIGHTS)

    write_once(write, list(factors.values()))


def load_lora(model: nnx.Module, folder: Source) -> None:
    """Give `model` the adapters that `save_lora` or PEFT wrote, in place of any that it has.

    As with `add_lora`, its other weights are frozen. If a tensor does not fit, or a setting (such
    as DoRA) is not supported, that is an error and the model stays as it was.
    """
    folder = Path(folder).expanduser()
    complete_replacement(folder)
    config = _read_config(folder / CONFIG)
    stored, layers = read_headers([folder / WEIGHTS]), linear_layers(model)
    namings = (
        {path: name for path, name in naming.items() if set(_keys(name)) & stored.keys()}
        for naming in _namings(model)
    )
    names = max(namings, key=len)
    bases = {path: getattr(layer, "base", layer) for path, layer in layers.items()}

    settings = {path: _rank_and_alpha(config, name) for path, name in names.items()}
    expected: dict[str, jax.ShapeDtypeStruct] = {}
    for path, name in names.items():
        (*stack, inputs, outputs), rank = bases[path].kernel.shape, settings[path][0]
        shapes = (*stack, rank, inputs), (*stack, outputs, rank)
        expected |= zip(_keys(name), (jax.ShapeDtypeStruct(s, "f4") for s in shapes), strict=True)
    require_same_tensors(folder / WEIGHTS, stored, expected)
    if not names:
        raise ValueError(f"{folder / WEIGHTS} holds no adapter")

    replacements = {layers[path]: base for path, base in bases.items()}
    for path, name in names.items():
        lora_a, lora_b = (jax.device_put(stored[key].read().mT.astype("f4")) for key in _keys(name))
        replacements[layers[path]] = LoRALinear(bases[path], lora_a, lora_b, settings[path][1])
    attach(model, replacements)


def _keys(name: str) -> tuple[str, str]:
    return f"{_PREFIX}{name}.lora_A.weight", f"{_PREFIX}{name}.lora_B.weight"


def _namings(model: nnx.Module) -> list[dict[str, str]]:
    """Each way of naming the linear layers, by path. The first is that of transformers' modules."""
    layouts = model._prefixes() if isinstance(model, Pretrained) else ({},)
    # However its checkpoint lies, a vision tower is under `model` once transformers has loaded it.
    ordered = sorted(layouts, key=lambda prefixes: "model.visual." not in prefixes.values())
    paths = linear_layers(model)
    return [{path: renamed(f"{path}.", prefixes)[:-1] for path in paths} for prefixes in ordered]


def _read_config(file: Path) -> Settings:
    config = Settings(read_json(file))
    config.one_of("peft_type", "LORA")
    config.one_of("bias", "none")
    # The other ways to start, such as PiSSA, change the base model's weights as well.
    config.one_of("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, value in config.values.items():
        if value and key not in _UNDERSTOOD:
            raise ValueError(f"{file} sets {key} to {value!r}, and brojax reads only plain LoRA")
    return config


def _rank_and_alpha(config: Settings, name: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> Any:
        for pattern, value in (config.values.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return config.number(key, 8)

    rank, alpha = int(setting("r", "rank_pattern")), setting("lora_alpha", "alpha_pattern")
    # rsLoRA scales by alpha / √rank.
    return rank, alpha * math.sqrt(rank) if config.flag("use_rslora") else alpha
