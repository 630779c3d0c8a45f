"""Adds low-rank adapters to a model's linear layers, and merges them into its weights."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from brojax.nn._int8 import Int8Linear
from brojax.nn._lora import LoRALinear
from brojax.ops._checks import Checks
from brojax.training._layers import chosen_layers, linear_layers, replace_layers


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
    for name, layer in chosen_layers(model, targets, "add_lora").items():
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
    adapters = adapters_of(model, "merge_lora")
    for name, adapter in adapters.items():
        if isinstance(adapter.base, Int8Linear):
            raise ValueError(f"merge_lora: {name} is int8; load the adapters into the float model")
    for adapter in adapters.values():
        kernel = adapter.base.kernel
        placed = kernel.sharding if kernel.get_value().committed else None
        kernel.set_value(jax.block_until_ready(jax.device_put(_merged(adapter), placed)))
    replace_layers(model, {adapter: adapter.base for adapter in adapters.values()})
    for weight in _base_weights(model):
        if weight.has_metadata("frozen"):
            weight.del_metadata("frozen")


def attach(model: nnx.Module, replacements: Mapping[Any, Any]) -> None:
    replace_layers(model, replacements)
    for weight in _base_weights(model):
        weight.set_metadata("frozen", True)


def adapters_of(model: nnx.Module, caller: str) -> dict[str, LoRALinear]:
    found = {n: layer for n, layer in linear_layers(model).items() if isinstance(layer, LoRALinear)}
    if not found:
        raise ValueError(f"{caller}: the model has no adapters")
    return found


def _base_weights(model: nnx.Module) -> list[nnx.Param]:
    weights = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
    return [weight for weight in weights if not isinstance(weight, nnx.LoRAParam)]


_merged = jax.jit(lambda adapter: adapter.kernel)
