"""Turns a model's linear layers into weight-only int8."""

from collections.abc import Sequence

from flax import nnx

from brojax.adapters._frozen import trains_in_full
from brojax.adapters._layers import chosen_layers, linear_layers, replace_layers
from brojax.nn._int8 import Int8Linear
from brojax.nn._lora import LoRA


def quantize(model: nnx.Module, *, targets: str | Sequence[str] | None = None) -> None:
    """Hold the weights of `model`'s linear layers as int8, in place, with a scale for each output.

    Activations keep their type. The int8 weights do not train, but they take adapters: call
    `add_lora` or `load_lora` afterwards. `targets` chooses layers as it does for `add_lora`.
    A head that `grow_vocabulary` has enlarged stays as it is, so that it can train.
    """
    layers = chosen_layers(model, linear_layers(model), targets, "quantize")
    for name, layer in layers.items():
        if isinstance(layer, LoRA):
            raise ValueError(f"quantize: {name} has an adapter; merge it, or add it afterwards")
    floats = [layer for layer in layers.values() if not isinstance(layer, Int8Linear)]
    fixed = [layer for layer in floats if not trains_in_full(layer.kernel)]
    replace_layers(model, {layer: Int8Linear(layer) for layer in fixed})
