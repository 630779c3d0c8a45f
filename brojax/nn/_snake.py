"""The periodic activation of neural vocoders."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._parameters import filled, value_of


class Snake(nnx.Module):
    """`ops.snake`. Each channel learns an alpha and, if `use_beta`, a beta. Both start at 1."""

    def __init__(
        self,
        num_features: int,
        *,
        use_beta: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features, self.dtype = num_features, dtype
        self.alpha = filled(num_features, 1, param_dtype)
        self.beta = filled(num_features, 1, param_dtype, wanted=use_beta)

    def __call__(self, x: Float[Array, "*batch C"]) -> Float[Array, "*batch C"]:
        return ops.snake(jnp.asarray(x, self.dtype), self.alpha[...], value_of(self.beta))
