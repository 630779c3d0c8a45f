"""The settings of the tower, in which the generations of Qwen-VL differ."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

from jaxtyping import Array

from brojax import nn, ops
from brojax.models._settings import Settings
from brojax.nn._plain_mlp import exact_gelu

_ACTIVATIONS = {
    "quick_gelu": ops.quick_gelu,
    "silu": ops.silu,
    "gelu": exact_gelu,
    "gelu_pytorch_tanh": ops.gelu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """A cell is a square of `merge_size` patches on a side, which becomes one token."""

    depth: int
    features: int
    hidden_features: int
    out_features: int
    num_heads: int
    channels: int
    patch_size: int
    frames_per_patch: int
    merge_size: int
    theta: float
    initializer_range: float
    activation: Callable[[Array], Array]
    gated: bool = False
    norm: Callable[..., Any] = nn.LayerNorm
    patch_bias: bool = False
    window: int | None = None  # Cells on a side.
    unwindowed_blocks: tuple[int, ...] = ()
    table_side: int | None = None  # Of the learned position table.
    deepstack_blocks: tuple[int, ...] = ()
    tokens_per_second: float | None = None  # With None, a video's time counts patches.
    timestamps: bool = False  # Text between a video's frames tells the time, so each is an image.

    @classmethod
    def read(cls, settings: Settings, model_type: str, out_features: int) -> Self:
        read_generation = {"qwen2_vl": _qwen2, "qwen2_5_vl": _qwen2_5}.get(model_type, _qwen3)
        fields = read_generation(settings)
        if model_type in ("qwen3_vl", "qwen3_vl_moe"):
            fields["deepstack_blocks"] = settings.integers("deepstack_visual_indexes", (8, 16, 24))
        key = "hidden_size" if model_type == "qwen2_vl" else "out_hidden_size"
        if settings.size(key, 3584) != out_features:
            settings.refuse(key, f"the decoder's hidden_size, {out_features}")
        num_heads = settings.size("num_heads", 16)
        if fields["features"] % (4 * num_heads):
            settings.refuse(
                "num_heads", f"a divisor of a quarter of the width, {fields['features']}"
            )
        rope = settings.section("rope_parameters")
        rope.one_of("rope_type", "axial", "default")
        return cls(
            out_features=out_features,
            num_heads=num_heads,
            channels=settings.size("in_channels", 3),
            frames_per_patch=settings.size("temporal_patch_size", 2),
            merge_size=settings.size("spatial_merge_size", 2),
            theta=rope.number("rope_theta", 10000.0),
            initializer_range=settings.number("initializer_range", 0.02),
            **fields,
        )

    @property
    def patch_shape(self) -> tuple[int, int, int, int]:
        return self.channels, self.frames_per_patch, self.patch_size, self.patch_size

    @property
    def patches_per_cell(self) -> int:
        return self.merge_size**2


def _qwen2(settings: Settings) -> dict[str, Any]:
    features = settings.size("embed_dim", 1280)
    return {
        "depth": settings.depth("depth", 32),
        "features": features,
        "hidden_features": int(features * settings.number("mlp_ratio", 4)),
        "patch_size": settings.size("patch_size", 14),
        "activation": _activation(settings, "quick_gelu"),
    }


def _qwen2_5(settings: Settings) -> dict[str, Any]:
    patch_size = settings.size("patch_size", 14)
    cell_size = patch_size * settings.size("spatial_merge_size", 2)
    if not (window := settings.size("window_size", 112) // cell_size):
        settings.refuse("window_size", f"at least the {cell_size} pixels of one token")
    return {
        "depth": settings.depth("depth", 32),
        "features": settings.size("hidden_size", 3584),
        "hidden_features": settings.size("intermediate_size", 3420),
        "patch_size": patch_size,
        "activation": _activation(settings, "silu"),
        "gated": True,
        "norm": nn.RMSNorm,
        "window": window,
        "unwindowed_blocks": settings.integers("fullatt_block_indexes", (7, 15, 23, 31)),
        "tokens_per_second": settings.number("tokens_per_second", 4),
    }


def _qwen3(settings: Settings) -> dict[str, Any]:
    entries = settings.size("num_position_embeddings", 2304)
    if math.isqrt(entries) ** 2 != entries:
        settings.refuse("num_position_embeddings", "a square number")
    return {
        "depth": settings.depth("depth", 27),
        "features": settings.size("hidden_size", 1152),
        "hidden_features": settings.size("intermediate_size", 4304),
        "patch_size": settings.size("patch_size", 16),
        "activation": _activation(settings, "gelu_pytorch_tanh"),
        "patch_bias": True,
        "table_side": math.isqrt(entries),
        "timestamps": True,
    }


def _activation(settings: Settings, default: str) -> Callable[[Array], Array]:
    others = [name for name in _ACTIVATIONS if name != default]
    return _ACTIVATIONS[settings.one_of("hidden_act", default, *others)]
