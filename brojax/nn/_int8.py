"""A linear layer whose weights are held as int8."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._linear import Linear
from brojax.nn._parameters import value_of


class Quantized(nnx.Variable):
    """Int8 weights or their scales, which never train."""


class Int8Linear(nnx.Module):
    """Stands in for a `Linear` of brojax or of Flax, whose bias it takes over."""

    def __init__(self, base: Any) -> None:
        self.in_features, self.out_features = base.in_features, base.out_features
        self.dtype, self.bias = base.dtype, nnx.data(base.bias)
        self.int8_kernel, self.scale = map(Quantized, _quantize(base.kernel[...]))
        self.int8_kernel.set_metadata("axes", getattr(base.kernel, "axes", None))

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        x = jnp.asarray(x, self.dtype)
        return ops.int8_linear(x, self.int8_kernel[...], self.scale[...], value_of(self.bias))

    @property
    def kernel(self) -> Float[Array, "in out"]:
        return self.int8_kernel[...] * self.scale[...]

    def _as_float(self) -> Linear:
        """A layer that computes the same and can train."""
        sizes = self.in_features, self.out_features
        layer = nnx.eval_shape(lambda: Linear(*sizes, dtype=self.dtype, rngs=nnx.Rngs(0)))
        layer.kernel, layer.bias = nnx.Param(self.kernel), self.bias
        if self.int8_kernel.axes:
            layer.kernel.set_metadata("axes", self.int8_kernel.axes)
        return layer

    @property
    def _on_disk(self) -> NoReturn:
        raise ValueError(
            "the model has int8 layers, for which PyTorch's layout has no place; keep the float "
            'checkpoint, or write this model with save_weights(layout="flax")'
        )


_quantize = jax.jit(ops.quantize_int8)
