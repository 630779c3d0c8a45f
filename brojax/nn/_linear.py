"""Dense layers."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as


class Linear(nnx.Module):
    """`x @ kernel + bias`, computed in `dtype`, or in the dtype of x if that is None."""

    _on_disk: ClassVar[OnDisk] = {"kernel": stored_as("weight", axes=(1, 0))}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        self.kernel = nnx.Param(
            kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        )
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        bias = None if self.bias is None else self.bias[...]
        return ops.linear(jnp.asarray(x, self.dtype), self.kernel[...], bias)
