"""The residual block of a diffusion U-Net."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._convolution import Conv
from brojax.nn._linear import Linear
from brojax.nn._norms import GroupNorm
from brojax.nn._parameters import value_of
from brojax.ops._checks import Checks


class ResBlock(nnx.Module):
    """`ops.resblock`, with its attributes named as in diffusers.

    With `condition_features`, each call takes a condition, such as a timestep's embedding, and
    shifts the channels by `time_emb_proj(silu(condition))` between the two convolutions.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        condition_features: int | None = None,
        num_groups: int = 32,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        def build(layer: type, *args: object, **options: object) -> Any:
            return layer(*args, **options, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

        norm = functools.partial(build, GroupNorm, num_groups=num_groups, epsilon=epsilon)
        self.num_groups, self.epsilon, self.dtype = num_groups, epsilon, dtype
        self.norm1, self.norm2 = norm(in_features), norm(out_features)
        self.conv1 = build(Conv, in_features, out_features, (3, 3))
        self.conv2 = build(Conv, out_features, out_features, (3, 3))
        self.conv_shortcut: Any = nnx.data(None)
        self.time_emb_proj: Any = nnx.data(None)
        if in_features != out_features:
            self.conv_shortcut = build(Conv, in_features, out_features, (1, 1))
        if condition_features is not None:
            self.time_emb_proj = build(Linear, condition_features, out_features)

    def __call__(
        self, x: Float[Array, "*batch H W in"], condition: Float[Array, "*#batch E"] | None = None
    ) -> Float[Array, "*batch H W out"]:
        Checks("ResBlock").require(
            (condition is None) == (self.time_emb_proj is None),
            "condition",
            "is missing" if condition is None else "is given",
            "to be given if, and only if, the block was built with condition_features",
        )
        return ops.resblock(
            jnp.asarray(x, self.dtype),
            (self.norm1.scale[...], self.norm1.bias[...]),
            _weights(self.conv1),
            (self.norm2.scale[...], self.norm2.bias[...]),
            _weights(self.conv2),
            None if self.conv_shortcut is None else _weights(self.conv_shortcut),
            shift=None if condition is None else self.time_emb_proj(ops.silu(condition)),
            num_groups=self.num_groups,
            eps=self.epsilon,
        )


def _weights(conv: Conv) -> tuple[Array, Array | None]:
    return conv.kernel[...], value_of(conv.bias)
