"""Saves adapters in the format of the PEFT library."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from brojax._disk import local_path
from brojax.adapters._frozen import may_have_changed
from brojax.adapters._layers import adaptable_layers
from brojax.adapters._lora import adapters_of
from brojax.adapters._peft_format import (
    PREFIX,
    WEIGHTS,
    Prefixes,
    covers,
    factor_names,
    layer_name,
    layer_of,
    named_weights,
    namings,
)
from brojax.adapters._tables import untie
from brojax.checkpoint._atomic import complete_replacement, replacing_files
from brojax.checkpoint._companions import (
    Files,
    as_json,
    config_at,
    config_in,
    files_to_save,
    origin_with,
    sparing_others,
    standard_files,
    write_files,
)
from brojax.checkpoint._folder import ADAPTER_CONFIG, CONFIG, Source, companion_files
from brojax.checkpoint._names import Weight
from brojax.checkpoint._tensors import write_tensors
from brojax.models._language_model import HEAD, LanguageModel
from brojax.models._pretrained import Origin
from brojax.models._registry import entry_for
from brojax.nn._int8 import Int8Linear
from brojax.nn._lora import LoRA
from brojax.sharding._hosts import write_once


def save_lora(
    model: nnx.Module, folder: Source, *, base_model: str | None = None, processor: Any = None
) -> None:
    """Write the adapters as a folder that `load_lora` and PEFT read.

    Any other weight that has changed since the adapters came, or was not frozen then, is written
    whole, as one of PEFT's `modules_to_save`.

    Args:
        base_model: the hub id or folder at which PEFT's `AutoPeftModel` classes look for the rest.
        processor: written too, as it is now. By default only a tokenizer that has changed is.
    """
    if isinstance(model, LanguageModel) and isinstance(model.get_input_embeddings(), LoRA):
        untie(model := nnx.clone(model))
    prefixes, origin = namings(model)[0], origin_with(model, processor)
    adapters = {layer_name(p, prefixes): a for p, a in adapters_of(model, "save_lora").items()}
    weights, modules = _changed_weights(model, prefixes)
    first = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        **_task(model, origin),
        "base_model_name_or_path": base_model and str(base_model),
        "revision": dict(origin.commits).get(str(base_model)),
        "r": int(first.rank),
        "lora_alpha": first.alpha,
        "rank_pattern": {name: a.rank for name, a in adapters.items() if a.rank != first.rank},
        "alpha_pattern": {name: a.alpha for name, a in adapters.items() if a.alpha != first.alpha},
        "target_modules": sorted(adapters),
        "modules_to_save": modules or None,
    }
    if isinstance(model, LanguageModel) and model.lm_head is None and HEAD in modules:
        config["ensure_weight_tying"] = True
    folder, files = local_path(folder), files_to_save(origin)
    is_needed = processor is not None or origin.has_new_files or files != dict(origin.files)
    factors = {
        key: factor[...]
        for name, a in adapters.items()
        for key, factor in zip(factor_names(name, a), (a.lora_a, a.lora_b), strict=True)
    }

    def write(values: Iterator[np.ndarray]) -> None:
        tensors = {key: next(values).mT for key in factors}
        for weight in weights:
            for name, tensor in weight.tensors(next(values)):
                layer, _, leaf = name.rpartition(".")
                tensors[f"{layer}.base_layer.{leaf}" if layer in adapters else name] = tensor
        _write_folder(folder, config, tensors, origin, files, is_needed=is_needed)

    write_once(write, [*factors.values(), *(weight.variable.get_value() for weight in weights)])


def _changed_weights(model: nnx.Module, prefixes: Prefixes) -> tuple[list[Weight], list[str]]:
    """The weights to write, and the layers to list as `modules_to_save`.

    PEFT needs every tensor of such a layer. It loads a tensor of any other into the base model.
    """
    weights = named_weights(model, prefixes)
    by_name = {name: w for own, w in weights.items() for name in (own, *w.copies)}
    changed = {name for name, weight in by_name.items() if may_have_changed(weight.variable)}
    plain = {layer_of(name) for name in by_name}
    wrapped = {
        layer_name(path, prefixes)
        for path, layer in adaptable_layers(model).items()
        if isinstance(layer, Int8Linear | LoRA)
    }
    modules = {  # Those whose name covers no other layer.
        module
        for module in {layer_of(name) for name in changed} - wrapped - {""}
        if not any(covers(module, other) for other in (plain | wrapped) - {module})
    }
    written = [w for name, w in weights.items() if name in changed or layer_of(name) in modules]
    return written, sorted(modules)


def _task(model: nnx.Module, origin: Origin) -> dict[str, Any]:
    """PEFT has no task type for a model that sees, and builds one from the name of its class."""
    entry = entry_for(config_in(dict(origin.files)))
    if name := entry and entry.transformers_class:
        mapping = {"base_model_class": name, "parent_library": "transformers"}
        return {"task_type": None, "auto_mapping": mapping}
    return {"task_type": "CAUSAL_LM" if isinstance(model, LanguageModel) else None}


def _write_folder(
    folder: Path,
    config: dict[str, Any],
    tensors: dict[str, np.ndarray],
    origin: Origin,
    companions: Files,
    *,
    is_needed: bool,
) -> None:
    """The `companions` are written if they are needed, or to replace an earlier adapter's."""
    complete_replacement(folder)
    own = {ADAPTER_CONFIG, WEIGHTS} if "peft_type" in config_at(folder / ADAPTER_CONFIG) else set()
    theirs = standard_files(companion_files(folder))  # With a config, they are a model's.
    if own and theirs and CONFIG not in theirs and (is_needed or origin.processor is not None):
        own, is_needed = own | theirs, True
    # With a config, the folder would be taken for a model's. One that is keeps its own stop ids.
    spared = {CONFIG, "generation_config.json"} if CONFIG in theirs else {CONFIG}
    names = standard_files(companions) - spared if is_needed else ()
    files = {name: companions[name] for name in names} | {ADAPTER_CONFIG: as_json(config)}
    files = sparing_others(folder, files, [WEIGHTS], own, origin)
    with replacing_files(folder, own) as staging:
        write_files(files, staging)
        write_tensors({PREFIX + name: x for name, x in tensors.items()}, staging / WEIGHTS)
