"""Adds low-rank adapters to a model's linear layers, and merges them into its weights."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from brojax.nn._experts import MixtureOfExperts
from brojax.nn._linear import Linear
from brojax.nn._lora import LoRALinear
from brojax.ops._checks import Checks

_LAYERS = (Linear, nnx.Linear, LoRALinear)


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    rngs: nnx.Rngs,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
) -> None:
    """Give linear layers of `model` an adapter each, in place, and freeze its other weights.

    The model's results stay the same until it trains. The adapters are `nnx.LoRAParam`s, and
    `train` updates nothing else of `model`. To train one part in full beside another's adapters,
    pass only that other part.

    Args:
        alpha: an adapter's output is scaled by `alpha / rank`. By default that is 1.
        targets: parts of the layers' paths, such as `"q_proj"`, `"layers.0.mlp"` or
            `"vision_encoder"`. By default every `Linear`, of brojax or of Flax. `lm_head` and the
            router of a mixture of experts are taken only where a target ends in their name.
    """
    check = Checks("add_lora")
    whole = isinstance(rank, numbers.Integral) and rank > 0
    check.require(whole, "rank", f"is {rank!r}", "to be a whole number above 0")
    check.require(alpha is None or 0 < alpha < math.inf, "alpha", f"is {alpha}", "to be above 0")

    adapters = {}
    for name, layer in _chosen_layers(model, [targets] if isinstance(targets, str) else targets):
        if isinstance(layer, LoRALinear):
            raise ValueError(f"add_lora: {name} has an adapter already")
        *stack, inputs, outputs = layer.kernel.shape
        bound = inputs**-0.5  # As in PEFT.
        lora_a = jax.random.uniform(rngs.params(), (*stack, inputs, rank), "f4", -bound, bound)
        lora_b = jnp.zeros((*stack, rank, outputs), jnp.float32)
        adapters[layer] = LoRALinear(layer, lora_a, lora_b, alpha or rank)
    attach(model, adapters)


def merge_lora(model: nnx.Module) -> None:
    """Add each adapter to its layer's weight, in place, remove it, and unfreeze the model.

    A weight keeps its dtype, so bfloat16 ones round off part of what the adapter learnt.
    """
    adapters = adapters_of(model, "merge_lora").values()
    for adapter in adapters:
        kernel = adapter.base.kernel
        placed = kernel.sharding if kernel.get_value().committed else None
        kernel.set_value(jax.block_until_ready(jax.device_put(_merged(adapter), placed)))
    _replace(model, {adapter: adapter.base for adapter in adapters})
    for weight in _base_weights(model):
        if weight.has_metadata("frozen"):
            weight.del_metadata("frozen")


def attach(model: nnx.Module, replacements: Mapping[Any, Any]) -> None:
    _replace(model, replacements)
    for weight in _base_weights(model):
        weight.set_metadata("frozen", True)


def linear_layers(model: nnx.Module) -> dict[str, Any]:
    """By path. A layer that has an adapter is given as that adapter."""
    modules = [(path, module) for path, module in nnx.iter_modules(model) if path]
    bases = {module.base for _, module in modules if isinstance(module, LoRALinear)}
    return {
        ".".join(map(str, path)): module
        for path, module in modules
        if isinstance(module, _LAYERS) and module not in bases
    }


def adapters_of(model: nnx.Module, caller: str) -> dict[str, LoRALinear]:
    found = {n: layer for n, layer in linear_layers(model).items() if isinstance(layer, LoRALinear)}
    if not found:
        raise ValueError(f"{caller}: the model has no adapters")
    return found


def _chosen_layers(model: nnx.Module, targets: Sequence[str] | None) -> list[tuple[str, Any]]:
    layers = linear_layers(model)
    routers = [m.gate for _, m in nnx.iter_modules(model) if isinstance(m, MixtureOfExperts)]

    def matches(name: str, target: str | None) -> bool:
        if name == "lm_head" or layers[name] in routers:
            return f".{name}".endswith(f".{target}")
        return target is None or f".{target}." in f".{name}."

    wanted = [None] if targets is None else targets
    for target in wanted or ["an empty list"]:
        if not any(matches(name, target) for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers})) or "none"
            raise ValueError(
                f"add_lora: no linear layer matches {target or 'by default'}; the model has {known}"
            )
    return [item for item in layers.items() if any(matches(item[0], t) for t in wanted)]


def _replace(model: nnx.Module, replacements: Mapping[Any, Any]) -> None:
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


def _base_weights(model: nnx.Module) -> list[nnx.Param]:
    weights = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
    return [weight for weight in weights if not isinstance(weight, nnx.LoRAParam)]


_merged = jax.jit(lambda adapter: adapter.kernel)
