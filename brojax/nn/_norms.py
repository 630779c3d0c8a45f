"""Normalisation layers. Each returns `dtype`, or the dtype of x if that is None.

They draw no random numbers, and take `rngs` so that every layer is built the same way.
"""

import math
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as
from brojax.nn._parameters import filled, value_of
from brojax.ops._checks import Checks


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


class GroupNorm(nnx.Module):
    """`ops.group_norm`. As in Flax, the first axis is the batch, and any others may follow."""

    _on_disk: ClassVar[OnDisk] = {"scale": stored_as("weight")}

    def __init__(
        self,
        num_features: int,
        num_groups: int = 32,
        *,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        use_scale: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        Checks("GroupNorm").divides("num_groups", num_groups, num_features, "features")
        self.num_features, self.num_groups = num_features, num_groups
        self.epsilon, self.dtype = epsilon, dtype
        self.scale = filled(num_features, 1, param_dtype, wanted=use_scale)
        self.bias = filled(num_features, 0, param_dtype, wanted=use_bias)

    def __call__(self, x: Float[Array, "B *size C"]) -> Float[Array, "B *size C"]:
        Checks("GroupNorm").require(x.ndim >= 2, "x", f"has shape {list(x.shape)}", "[B, ..., C]")
        images = _at_least(x, self.dtype).reshape(len(x), math.prod(x.shape[1:-1]), 1, x.shape[-1])
        scale, bias = value_of(self.scale), value_of(self.bias)
        y = ops.group_norm(images, scale, bias, num_groups=self.num_groups, eps=self.epsilon)
        return jnp.asarray(y.reshape(x.shape), self.dtype)


class BatchNorm(nnx.Module):
    """`ops.batch_norm`. `model.eval()` and `model.train()` set `use_running_average`.

    As in Flax, `momentum` is the share of the running statistics that each step keeps. As in
    PyTorch, the running variance is the unbiased one.
    """

    _on_disk: ClassVar[OnDisk] = {
        "scale": stored_as("weight"),
        "mean": stored_as("running_mean"),
        "var": stored_as("running_var"),
    }

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        use_scale: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features, self.use_running_average = num_features, use_running_average
        self.momentum, self.epsilon, self.dtype = momentum, epsilon, dtype
        self.scale = filled(num_features, 1, param_dtype, wanted=use_scale)
        self.bias = filled(num_features, 0, param_dtype, wanted=use_bias)
        self.mean = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(num_features, jnp.float32))

    def __call__(
        self, x: Float[Array, "*batch C"], use_running_average: bool | None = None
    ) -> Float[Array, "*batch C"]:
        if use_running_average is None:
            use_running_average = self.use_running_average
        y, mean, var = ops.batch_norm(
            _at_least(x, self.dtype),
            value_of(self.scale),
            value_of(self.bias),
            self.mean[...],
            self.var[...],
            training=not use_running_average,
            momentum=1 - self.momentum,
            eps=self.epsilon,
        )
        if not use_running_average:
            self.mean[...], self.var[...] = mean, var
        return jnp.asarray(y, self.dtype)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _at_least(x: Array, dtype: DTypeLike | None) -> Array:
    """Widen x to `dtype`, but never round it before its statistics are taken."""
    return x if dtype is None else jnp.asarray(x, jnp.result_type(x, dtype))
