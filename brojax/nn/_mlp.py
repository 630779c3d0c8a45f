"""The feed-forward block of a transformer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._linear import Linear


class GatedMLP(nnx.Module):
    """`down_proj(activation(gate_proj(x))·up_proj(x))`: SwiGLU, or GEGLU with `ops.gelu`."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: Callable[[Array], Array] = ops.silu,
        use_bias: bool = False,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(
            Linear,
            use_bias=use_bias,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.activation = activation
        self.gate_proj = linear(features, hidden_features)._named("features", "hidden")
        self.up_proj = linear(features, hidden_features)._named("features", "hidden")
        self.down_proj = linear(hidden_features, features)._named("hidden", "features")

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "*batch C"]) -> Float[Array, "*batch C"]:
        # The backward redoes the elementwise steps, and no matrix product. It thus keeps two
        # hidden-sized arrays instead of five.
        @jax.checkpoint
        def combine(down_proj: Linear, gate: Array, up: Array) -> Array:
            return down_proj(self.activation(gate) * up)

        return combine(self.down_proj, self.gate_proj(x), self.up_proj(x))
