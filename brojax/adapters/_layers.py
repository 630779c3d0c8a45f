"""Finds a model's linear layers and embeddings, and swaps them for others."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from brojax.models._language_model import HEAD, LanguageModel
from brojax.nn._experts import MixtureOfExperts
from brojax.nn._int8 import Int8Linear
from brojax.nn._linear import Embed, Linear
from brojax.nn._lora import LoRA, LoRAEmbed

EMBEDDINGS = (Embed, nnx.Embed, LoRAEmbed)
_LAYERS = (Linear, nnx.Linear, Int8Linear, LoRA, *EMBEDDINGS)


def adaptable_layers(model: nnx.Module) -> dict[str, Any]:
    """By path. A layer that has an adapter is given as that adapter, and a tied head as None."""
    modules = [(path, module) for path, module in nnx.iter_modules(model) if path]
    bases = {module.base for _, module in modules if isinstance(module, LoRA)}
    layers = {
        ".".join(map(str, path)): module
        for path, module in modules
        if isinstance(module, _LAYERS) and module not in bases
    }
    return layers | ({HEAD: model.lm_head} if isinstance(model, LanguageModel) else {})


def linear_layers(model: nnx.Module) -> dict[str, Any]:
    layers = adaptable_layers(model).items()
    return {name: x for name, x in layers if x is not None and not isinstance(x, EMBEDDINGS)}


def chosen_layers(
    model: nnx.Module, layers: Mapping[str, Any], targets: str | Sequence[str] | None, caller: str
) -> dict[str, Any]:
    routers = [m.gate for _, m in nnx.iter_modules(model) if isinstance(m, MixtureOfExperts)]

    def matches(name: str, target: str | None) -> bool:
        if name == HEAD or layers[name] in routers or isinstance(layers[name], EMBEDDINGS):
            return f".{name}".endswith(f".{target}")
        return target is None or f".{target}." in f".{name}."

    wanted = [targets] if targets is None or isinstance(targets, str) else targets
    for target in wanted or ["an empty list"]:
        if not any(matches(name, target) for name in layers):
            kinds = {(isinstance(x, EMBEDDINGS), n.rpartition(".")[2]) for n, x in layers.items()}
            known = ", ".join(name for _, name in sorted(kinds)) or "none"
            raise ValueError(
                f"{caller}: no linear layer matches {target or 'by default'}; the model has {known}"
            )
    return {name: layers[name] for name in layers if any(matches(name, t) for t in wanted)}


def replace_layers(model: nnx.Module, replacements: Mapping[Any, Any]) -> None:
    """Swap layers wherever they are held, so that one which is shared stays so."""

    def is_node(node: Any) -> bool:
        return isinstance(node, nnx.Module | nnx.Variable)

    def swapped(node: Any) -> Any:
        return replacements.get(node, node) if isinstance(node, _LAYERS) else node

    for _, module in list(nnx.iter_modules(model)):
        attributes = vars(module)
        for name, value in attributes.items():
            if any(swapped(node) is not node for node in jax.tree.leaves(value, is_node)):
                attributes[name] = jax.tree.map(swapped, value, is_leaf=is_node)
