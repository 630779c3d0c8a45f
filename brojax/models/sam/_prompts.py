"""Turns points and boxes into tokens, and a rough mask into a term for each cell of the image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from brojax import nn
from brojax.models.sam._config import PromptConfig
from brojax.nn._plain_mlp import exact_gelu

# What a point's label means.
BACKGROUND, FOREGROUND, TOP_LEFT, BOTTOM_RIGHT = range(4)
NOT_A_POINT = -1  # A learned token.
BLANK = -10  # transformers' padding: a token of zeros, which is attended to all the same.
ABSENT = -100  # Padding that changes nothing.


class Fixed(nnx.Variable):
    """A weight that is saved and loaded, and never trained."""


class FourierFeatures(nnx.Module):
    """Random waves over the image. They stay in float32, where a pixel's phase is not lost."""

    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.positional_embedding = Fixed(jax.random.normal(rngs.params(), (2, features // 2)))

    def __call__(
        self, points: Float[Array, "*batch 2"], width: int, height: int
    ) -> Float[Array, "*batch C"]:
        """The features of the centres of pixels (x, y)."""
        centred = 2 * (points + 0.5) / np.array([width, height], np.float32) - 1
        waves = self.positional_embedding[...].astype(jnp.float32)
        angles = 2 * np.pi * jnp.matmul(centred, waves, precision="highest")
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def of_grid(self, rows: int, columns: int) -> Float[Array, "rows*columns C"]:
        cells = jnp.indices((rows, columns), jnp.float32)[::-1]
        return self(cells.reshape(2, -1).T, columns, rows)


class MaskEmbedding(nnx.Module):
    def __init__(self, config: PromptConfig, **options: Any) -> None:
        channels, epsilon = config.mask_input_channels, config.layer_norm_eps
        self.conv1 = nn.Conv(1, channels // 4, (2, 2), 2, **options)
        self.layer_norm1 = nn.LayerNorm(channels // 4, epsilon=epsilon, **options)
        self.conv2 = nn.Conv(channels // 4, channels, (2, 2), 2, **options)
        self.layer_norm2 = nn.LayerNorm(channels, epsilon=epsilon, **options)
        self.conv3 = nn.Conv(channels, config.hidden_size, (1, 1), **options)

    def __call__(self, logits: Float[Array, "*batch h w"]) -> Float[Array, "*batch h/4 w/4 C"]:
        x = exact_gelu(self.layer_norm1(self.conv1(logits[..., None])))
        return self.conv3(exact_gelu(self.layer_norm2(self.conv2(x))))


class PromptEncoder(nnx.Module):
    def __init__(self, config: PromptConfig, **options: Any) -> None:
        self.mask_embed = MaskEmbedding(config, **options)
        self.no_mask_embed = learned_tokens(1, config.hidden_size, **options)
        self.not_a_point_embed = learned_tokens(1, config.hidden_size, **options)
        self.point_embed = nnx.List(
            [learned_tokens(1, config.hidden_size, **options) for _ in range(4)]
        )

    def tokens(
        self, positions: Float[Array, "B N P C"], labels: Int[Array, "B N P"]
    ) -> Float[Array, "B N P C"]:
        labels = labels[..., None]
        tokens = jnp.where(labels == NOT_A_POINT, self.not_a_point_embed.embedding[...], 0)
        for label, embed in enumerate(self.point_embed):
            tokens = jnp.where(labels == label, positions + embed.embedding[...], tokens)
        return tokens

    def cells(self, masks: Float[Array, "B #N h w"] | None) -> Float[Array, "..."]:
        return self.no_mask_embed.embedding[...] if masks is None else self.mask_embed(masks)


def learned_tokens(count: int, features: int, **options: Any) -> nn.Embed:
    return nn.Embed(count, features, embedding_init=jax.nn.initializers.normal(1.0), **options)


def as_labelled_points(
    batch_size: int,
    points: Float[Array, "B N P 2"] | None,
    labels: Int[Array, "B N P"] | None,
    boxes: Float[Array, "B N 4"] | None,
) -> tuple[Float[Array, "B N _ 2"], Int[Array, "B N _"]]:
    """Append each box's corners. As SAM was trained, points without a box gain a `NOT_A_POINT`."""
    if points is None:
        points = jnp.zeros((batch_size, 1 if boxes is None else boxes.shape[1], 0, 2))
    if labels is None:
        labels = jnp.full(points.shape[:-1], FOREGROUND)
    objects = points.shape[:2]
    if boxes is None:
        wanted: Bool[Array, "B N 1"] = (labels != ABSENT).any(-1, keepdims=True)
        wanted &= (labels != TOP_LEFT).all(-1, keepdims=True)
        more, more_labels = jnp.zeros((*objects, 1, 2)), jnp.where(wanted, NOT_A_POINT, ABSENT)
    else:
        more = boxes.reshape(*objects, 2, 2)
        more_labels = jnp.broadcast_to(np.array([TOP_LEFT, BOTTOM_RIGHT]), (*objects, 2))
    return jnp.concatenate([points, more], 2), jnp.concatenate([labels, more_labels], 2)
