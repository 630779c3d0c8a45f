"""A recurrent layer."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as
from brojax.nn._parameters import filled, value_of
from brojax.ops._lstm import State


class LSTM(nnx.Module):
    """`ops.lstm` over a whole sequence. It returns `(every h, (h, c))`."""

    _on_disk: ClassVar[OnDisk] = {
        "kernel": stored_as("weight_ih", axes=(1, 0)),
        "recurrent_kernel": stored_as("weight_hh", axes=(1, 0)),
    }

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        recurrent_kernel_init: Initializer = jax.nn.initializers.orthogonal(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.hidden_features, self.dtype = in_features, hidden_features, dtype
        gates = 4 * hidden_features
        self.kernel = nnx.Param(kernel_init(rngs.params(), (in_features, gates), param_dtype))
        # The QR decomposition behind an orthogonal matrix has no 16-bit form.
        recurrent = recurrent_kernel_init(rngs.params(), (hidden_features, gates), jnp.float32)
        self.recurrent_kernel = nnx.Param(recurrent.astype(param_dtype))
        self.bias = filled(gates, 0, param_dtype, wanted=use_bias)

    def __call__(
        self, x: Float[Array, "*batch T in"], *, initial_state: State | None = None
    ) -> tuple[Float[Array, "*batch T H"], State]:
        weights = self.kernel[...], self.recurrent_kernel[...], value_of(self.bias)
        return ops.lstm(jnp.asarray(x, self.dtype), *weights, initial_state=initial_state)
