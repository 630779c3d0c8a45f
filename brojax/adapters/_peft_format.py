"""PEFT's names for a model's layers and weights, and the settings of its adapter_config.json."""

import math
import re
from pathlib import Path
from typing import Any

from flax import nnx

from brojax.adapters._frozen import own_weights
from brojax.adapters._layers import EMBEDDINGS
from brojax.checkpoint._folder import read_json
from brojax.checkpoint._names import Weight, renamed
from brojax.models._pretrained import Pretrained
from brojax.models._settings import Settings
from brojax.nn._int8 import Int8Linear
from brojax.nn._layout import stored_as
from brojax.nn._lora import LoRA

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
Prefixes = dict[str, str]

# Settings that are applied here, that the tensors spell out, or that leave a trained adapter's
# output as it is. Any other must be unset.
_UNDERSTOOD = {
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias",
    "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "auto_mapping", "base_model_name_or_path", "revision", "task_type",
    "inference_mode", "peft_version", "lora_dropout", "megatron_core", "qalora_group_size",
    "eva_config", "runtime_config", "modules_to_save", "ensure_weight_tying", "modules_to_tie",
    "target_modules_to_tie", "trainable_token_indices",
}  # fmt: skip


def namings(model: nnx.Module) -> list[Prefixes]:
    """Each way of naming the model's parts. The first is that of transformers' modules."""
    layouts = model._prefixes() if isinstance(model, Pretrained) else ({},)
    # However its checkpoint lies, a vision tower is under `model` once transformers has loaded it.
    return sorted(layouts, key=lambda prefixes: "model.visual." not in prefixes.values())


def layer_name(path: str, prefixes: Prefixes) -> str:
    return renamed(f"{path}.", prefixes)[:-1]


def factor_names(name: str, layer: Any) -> tuple[str, str]:
    if isinstance(layer, EMBEDDINGS):
        return f"{name}.lora_embedding_A", f"{name}.lora_embedding_B"
    return f"{name}.lora_A.weight", f"{name}.lora_B.weight"


def named_weights(model: nnx.Module, prefixes: Prefixes) -> dict[str, Weight]:
    """The model's own weights, as transformers' modules name and hold them without adapters."""
    nodes, weights = dict(nnx.iter_graph(model)), {}
    aliases = model._aliases() if isinstance(model, Pretrained) else {}
    for (*path, attribute), variable in own_weights(model).items():
        layer = nodes[tuple(path)]
        on_disk = {} if isinstance(layer, Int8Linear) else getattr(layer, "_on_disk", {})
        # Experts are held as one tensor, which is the last of their layouts.
        (piece,) = on_disk.get(attribute, stored_as(str(attribute)))[-1]
        if path and isinstance(nodes[tuple(path[:-1])], LoRA):
            path.pop()
        own = ".".join(map(str, (*path, piece.name)))
        copies = tuple(renamed(alias, prefixes) for alias in aliases if aliases[alias] == own)
        name = renamed(own, prefixes)
        weights[name] = Weight(variable, (piece._replace(name=name),), copies)
    return weights


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def read_config(file: Path) -> Settings:
    config = Settings(read_json(file))
    config.one_of("peft_type", "LORA")
    config.one_of("bias", "none", "all", "lora_only")
    # The other ways to start, such as PiSSA, change the base model's weights as well.
    config.one_of("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, value in config.values.items():
        if value and key not in _UNDERSTOOD:
            raise ValueError(f"{file} sets {key} to {value!r}, and brojax reads only plain LoRA")
    modules = config.values.get("modules_to_save") or []
    if not (isinstance(modules, list) and all(isinstance(module, str) for module in modules)):
        config.refuse("modules_to_save", "a list of names")
    for key in ("rank_pattern", "alpha_pattern"):
        try:
            re.compile("|".join(f"({pattern})" for pattern in config.section(key).values))
        except re.error:
            config.refuse(key, "keys that are regular expressions")
    return config


def rank_and_alpha(config: Settings, name: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> Any:
        for pattern in (section := config.section(patterns)).values:
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return section.number(pattern)
        return config.number(key, 8)

    rank, alpha = int(setting("r", "rank_pattern")), setting("lora_alpha", "alpha_pattern")
    # rsLoRA scales by alpha / √rank.
    return rank, alpha * math.sqrt(rank) if config.flag("use_rslora") else alpha


def is_saved_module(config: Settings, tensor: str) -> bool:
    """Whether `modules_to_save` covers a tensor, of which PEFT then trains a copy."""
    modules = config.values.get("modules_to_save") or ()
    return any(covers(module, layer_of(tensor)) for module in modules)


def covers(module: str, layer: str) -> bool:
    return f".{module}." in f".{layer}."


def trained_tokens(config: Settings, layer: str) -> tuple[int, ...]:
    """The ids whose rows in `layer` the adapter replaces."""
    if not isinstance(config.values.get(key := "trainable_token_indices"), dict):
        return config.integers(key)
    by_layer = config.section(key)
    # A head that is not listed follows the embedding to which it is tied.
    named = [name for name in by_layer.values if layer.endswith(name)]
    return by_layer.integers([*named, *by_layer.values, layer][0])
