"""Normalisation layers. Each returns `dtype`, or the dtype of x if that is None.

They draw no random numbers, and take `rngs` so that every layer is built the same way.
"""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as
from brojax.nn._parameters import filled, value_of


class RMSNorm(nnx.Module):
    """`ops.rms_norm`. With `zero_centered` it multiplies by `1 + scale`, and scale starts at 0."""

    _on_disk: ClassVar[OnDisk] = {"scale": stored_as("weight")}

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        use_scale: bool = True,
        zero_centered: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features, self.epsilon, self.dtype = num_features, epsilon, dtype
        self.zero_centered = zero_centered
        self.scale = filled(num_features, 0 if zero_centered else 1, param_dtype, wanted=use_scale)

    def __call__(self, x: Float[Array, "*batch C"]) -> Float[Array, "*batch C"]:
        scale = value_of(self.scale)
        if self.zero_centered and scale is not None:
            scale = 1 + scale.astype(jnp.float32)
        y = ops.rms_norm(_at_least(x, self.dtype), scale, eps=self.epsilon)
        return jnp.asarray(y, self.dtype)


class LayerNorm(nnx.Module):
    """`ops.layer_norm`. As in Flax, `epsilon` defaults to 1e-6; PyTorch's is 1e-5."""

    _on_disk: ClassVar[OnDisk] = {"scale": stored_as("weight")}

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        use_scale: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features, self.epsilon, self.dtype = num_features, epsilon, dtype
        self.scale = filled(num_features, 1, param_dtype, wanted=use_scale)
        self.bias = filled(num_features, 0, param_dtype, wanted=use_bias)

    def __call__(self, x: Float[Array, "*batch C"]) -> Float[Array, "*batch C"]:
        x, scale, bias = _at_least(x, self.dtype), value_of(self.scale), value_of(self.bias)
        return jnp.asarray(ops.layer_norm(x, scale, bias, eps=self.epsilon), self.dtype)


def _at_least(x: Array, dtype: DTypeLike | None) -> Array:
    """Widen x to `dtype`, but never round it before its statistics are taken."""
    return x if dtype is None else jnp.asarray(x, jnp.result_type(x, dtype))
