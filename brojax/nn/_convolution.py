"""Convolution layers, channels last, computed in `dtype`, or in the dtype of x if that is None."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as
from brojax.nn._parameters import filled, value_of
from brojax.ops._checks import Checks, PerAxis
from brojax.ops._convolution import convolve, convolve_transposed
from brojax.ops._correlation import Padding, span

PaddingLike = Literal["SAME", "VALID"] | int | Sequence[PerAxis]


class _Convolution(nnx.Module):
    """The parameters and settings that the three layers share."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        *,
        kernel_dilation: PerAxis = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check, rank = Checks(type(self).__name__), np.size(kernel_size)
        check.require(1 <= rank <= 3, "kernel_size", f"is {kernel_size}", "one to three axes")
        check.divides("feature_group_count", feature_group_count, in_features, "input features")
        check.divides("feature_group_count", feature_group_count, out_features, "output features")
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        self.kernel_size = check.per_axis("kernel_size", kernel_size, rank, lowest=1)
        self.strides = check.per_axis("strides", strides, rank, lowest=1)
        self.kernel_dilation = check.per_axis("kernel_dilation", kernel_dilation, rank, lowest=1)
        self.feature_group_count = feature_group_count
        shape = (*self.kernel_size, in_features // feature_group_count, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = filled(out_features, 0, param_dtype, wanted=use_bias)

    @property
    def _on_disk(self) -> OnDisk:
        rank = len(self.kernel_size)
        return {"kernel": stored_as("weight", axes=(rank + 1, rank, *range(rank)))}

    @property
    def _spans(self) -> tuple[int, ...]:
        return tuple(map(span, self.kernel_size, self.kernel_dilation))

    def _operands(self, x: Array) -> tuple[Array, Array, Array | None]:
        return jnp.asarray(x, self.dtype), self.kernel[...], value_of(self.bias)

    def _pairs(self, padding: PaddingLike) -> Padding | Literal["SAME"]:
        check, rank = Checks(type(self).__name__), len(self.kernel_size)
        if isinstance(padding, str):
            check.one_of("padding", padding, ("SAME", "VALID"))
            return "SAME" if padding == "SAME" else ((0, 0),) * rank
        return check.sides("padding", padding, rank)


class Conv(_Convolution):
    """A convolution over as many axes as `kernel_size` has: `3` is one axis and `(3, 3)` two.

    `padding` is `"SAME"`, `"VALID"`, an int, or for each axis an int or a `(low, high)` pair.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        *,
        padding: PaddingLike = "SAME",
        kernel_dilation: PerAxis = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count,
            use_bias=use_bias,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.padding = self._pairs(padding)

    def __call__(self, x: Float[Array, "*axes in"]) -> Float[Array, "..."]:
        check, rank, padding = Checks("Conv"), len(self.kernel_size), self.padding
        check.require(np.ndim(x) > rank, "x", f"has shape {list(np.shape(x))}", f"{rank + 1} axes")
        if isinstance(padding, str):
            size = x.shape[-1 - rank : -1]
            padding = tuple(lax.padtype_to_pads(size, self._spans, self.strides, padding))
        options = (self.strides, padding, self.kernel_dilation, self.feature_group_count)
        x, w, b = self._operands(x)
        return convolve(check, x, w, b, *options)


class ConvTranspose(_Convolution):
    """PyTorch's transposed convolution, whose taps run the other way from Flax's.

    `"SAME"` padding makes each axis `strides` times as long. Numbers crop the output, as in
    `ops.conv_transpose2d`, and `"VALID"` crops nothing.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        *,
        padding: PaddingLike = "SAME",
        output_padding: PerAxis = 0,
        kernel_dilation: PerAxis = 1,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            kernel_dilation=kernel_dilation,
            use_bias=use_bias,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        crop = self._pairs(padding)
        if isinstance(crop, str):
            overlaps = (k - s for k, s in zip(self._spans, self.strides, strict=True))
            crop = tuple((max(n, 0) // 2, n - max(n, 0) // 2) for n in overlaps)
        self.padding = crop
        self.output_padding = Checks("ConvTranspose").per_axis(
            "output_padding", output_padding, len(crop), lowest=0
        )

    @property
    def _on_disk(self) -> OnDisk:
        rank = len(self.kernel_size)
        return {"kernel": stored_as("weight", axes=(rank, rank + 1, *range(rank)))}

    def __call__(self, x: Float[Array, "*axes in"]) -> Float[Array, "..."]:
        options = (self.strides, self.padding, self.output_padding, self.kernel_dilation, 1)
        x, w, b = self._operands(x)
        return convolve_transposed(Checks("ConvTranspose"), x, w, b, *options)


class CausalConv(_Convolution):
    """`ops.causal_conv1d`. It takes the arguments of `Conv`, with one axis and no `padding`.

    A depthwise one, with as many groups as features, can also run a few samples at a time.
    """

    def __call__(
        self, x: Float[Array, "*batch T in"], *, segment_ids: Int[Array, "*batch T"] | None = None
    ) -> Float[Array, "*batch To out"]:
        return ops.causal_conv1d(
            *self._operands(x),
            stride=self.strides,
            dilation=self.kernel_dilation,
            groups=self.feature_group_count,
            segment_ids=segment_ids,
        )

    def init_state(
        self, batch_size: int, dtype: DTypeLike | None = None
    ) -> Float[Array, "B history C"]:
        """The state of `extend` before any sample, by default in the layer's dtype or float32."""
        dtype = self.dtype if dtype is None else dtype
        return jnp.zeros((batch_size, self._spans[0] - 1, self.in_features), dtype)

    def extend(
        self, state: Float[Array, "*batch history C"], x: Float[Array, "*batch T C"]
    ) -> tuple[Float[Array, "*batch T C"], Float[Array, "*batch history C"]]:
        """The outputs for the next samples, and the state after them."""
        Checks("CausalConv.extend").one_of("strides", self.strides[0], (1,))
        x, kernel, bias = self._operands(x)
        return ops.causal_conv1d_update(x, state, kernel, bias, dilation=self.kernel_dilation)
