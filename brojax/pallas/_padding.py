"""Fits arrays to the kernels' tiles, and back."""

from typing import Any

import jax
import jax.numpy as jnp


def pad(x: jax.Array, multiples: dict[int, int], **options: Any) -> jax.Array:
    """Lengthen each given axis to a multiple of its number."""
    widths = [(0, -size % multiples.get(axis, 1)) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, **options) if any(after for _, after in widths) else x


def crop(x: jax.Array, like: jax.Array) -> jax.Array:
    """Undo padding, and take the dtype of `like`."""
    return x[tuple(map(slice, like.shape))].astype(like.dtype)
