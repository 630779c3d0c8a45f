"""The image encoder: a vision transformer whose blocks attend in windows or over the whole grid."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from brojax import nn, ops
from brojax.models._blocks import run_block
from brojax.models.sam._config import EncoderConfig
from brojax.nn._plain_mlp import PlainMLP
from brojax.ops._checks import PerAxis

MLP = functools.partial(PlainMLP, names=("lin1", "lin2"))


class SamBlock(nnx.Module):
    """`nn.RelPosAttention` and then a GELU MLP, each on a normalised residual stream.

    Args:
        grid_size, window, use_bias: as in `nn.RelPosAttention`. Pass one of the first two.
        attention_dropout: its `dropout_rate`.
        hidden_features: the MLP's width, by default `4 * features`.
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int,
        grid_size: PerAxis | None = None,
        window: int | None = None,
        hidden_features: int | None = None,
        use_bias: bool = True,
        attention_dropout: float = 0.0,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.layer_norm1 = nn.LayerNorm(features, epsilon=epsilon, **options)
        self.attn = nn.RelPosAttention(
            features,
            num_heads=num_heads,
            grid_size=grid_size,
            window=window,
            use_bias=use_bias,
            dropout_rate=attention_dropout,
            **options,
        )
        self.layer_norm2 = nn.LayerNorm(features, epsilon=epsilon, **options)
        self.mlp = MLP(features, hidden_features or 4 * features, **options)

    def __call__(self, x: Float[Array, "B rows columns C"]) -> Float[Array, "B rows columns C"]:
        x = x + self.attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class Neck(nnx.Module):
    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        self.conv1 = nn.Conv(in_features, features, (1, 1), use_bias=False, **options)
        self.layer_norm1 = nn.LayerNorm(features, **options)
        self.conv2 = nn.Conv(features, features, (3, 3), use_bias=False, **options)
        self.layer_norm2 = nn.LayerNorm(features, **options)

    def __call__(self, x: Float[Array, "B rows columns in"]) -> Float[Array, "B rows columns C"]:
        return self.layer_norm2(self.conv2(self.layer_norm1(self.conv1(x))))


class ImageEncoder(nnx.Module):
    def __init__(self, config: EncoderConfig, **options: Any) -> None:
        width, patch = config.hidden_size, (config.patch_size,) * 2
        side = config.image_size // config.patch_size
        self.patch_embed = nnx.Dict(
            projection=nn.Conv(config.num_channels, width, patch, patch, padding=0, **options)
        )
        self.pos_embed = nnx.Param(jnp.zeros((1, side, side, width), options["param_dtype"]))
        block = functools.partial(
            SamBlock,
            width,
            num_heads=config.num_attention_heads,
            hidden_features=config.mlp_dim,
            use_bias=config.qkv_bias,
            attention_dropout=config.attention_dropout,
            epsilon=config.layer_norm_eps,
            **options,
        )
        self.layers = nnx.List(
            [block(window=n) if n else block(grid_size=side) for n in config.windows]
        )
        self.neck = Neck(width, config.output_channels, **options)

    @jax.named_scope("image_encoder")
    def __call__(
        self, pixels: Float[Array, "B height width 3"]
    ) -> Float[Array, "B rows columns C"]:
        x = self.patch_embed["projection"](pixels)
        positions, grid = self.pos_embed[...], x.shape[1:3]
        if positions.shape[1:3] != grid:
            positions = ops.resize2d(positions, size=grid, mode="bicubic", cubic_a=-0.75)
        x = x + positions.astype(x.dtype)
        for block in self.layers:
            x = run_block(block.__call__, x)
        return self.neck(x)
