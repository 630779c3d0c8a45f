"""The settings of a SAM. Fields that share a name with a key of config.json share its meaning."""

import dataclasses
from typing import Self

from brojax.models._settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    hidden_size: int
    output_channels: int
    num_attention_heads: int
    num_channels: int
    mlp_dim: int
    image_size: int
    patch_size: int
    layer_norm_eps: float
    qkv_bias: bool
    windows: tuple[int | None, ...]  # For each layer.
    attention_dropout: float = 0.0

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("hidden_act", "gelu")
        settings.one_of("use_abs_pos", True)
        settings.one_of("use_rel_pos", True)
        width, patch_size = settings.size("hidden_size", 768), settings.size("patch_size", 16)
        if (image_size := settings.size("image_size", 1024)) % patch_size:
            settings.refuse("image_size", f"a multiple of the patch size, {patch_size}")
        if (window := settings.integer("window_size", 14)) < 0:
            settings.refuse("window_size", "an integer that is not negative")
        unwindowed = settings.integers("global_attn_indexes", (2, 5, 8, 11))
        layers = range(settings.depth("num_hidden_layers", 12))
        return cls(
            hidden_size=width,
            output_channels=settings.size("output_channels", 256),
            num_attention_heads=_heads(settings, 12, width),
            num_channels=settings.size("num_channels", 3),
            mlp_dim=settings.size("mlp_dim", int(width * settings.number("mlp_ratio", 4))),
            image_size=image_size,
            patch_size=patch_size,
            layer_norm_eps=settings.number("layer_norm_eps", 1e-6),
            qkv_bias=settings.flag("qkv_bias", True),
            windows=tuple(None if i in unwindowed else window or None for i in layers),
            attention_dropout=settings.rate("attention_dropout"),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptConfig:
    hidden_size: int
    mask_input_channels: int
    layer_norm_eps: float

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("hidden_act", "gelu")
        settings.one_of("num_point_embeddings", 4)
        if (channels := settings.size("mask_input_channels", 16)) % 4:
            settings.refuse("mask_input_channels", "a multiple of 4")
        return cls(
            hidden_size=settings.size("hidden_size", 256),
            mask_input_channels=channels,
            layer_norm_eps=settings.number("layer_norm_eps", 1e-6),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskDecoderConfig:
    hidden_size: int
    mlp_dim: int
    num_hidden_layers: int
    num_attention_heads: int
    attention_downsample_rate: int
    num_multimask_outputs: int
    iou_head_depth: int
    iou_head_hidden_dim: int
    layer_norm_eps: float

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("hidden_act", "relu")
        width = settings.size("hidden_size", 256)
        rate = settings.size("attention_downsample_rate", 2)
        return cls(
            hidden_size=width,
            mlp_dim=settings.size("mlp_dim", 2048),
            num_hidden_layers=settings.depth("num_hidden_layers", 2),
            num_attention_heads=_heads(settings, 8, width, width // 2, width // rate),
            attention_downsample_rate=rate,
            num_multimask_outputs=settings.depth("num_multimask_outputs", 3),
            iou_head_depth=settings.depth("iou_head_depth", 3),
            iou_head_hidden_dim=settings.size("iou_head_hidden_dim", 256),
            layer_norm_eps=settings.number("layer_norm_eps", 1e-6),
        )


@dataclasses.dataclass(frozen=True)
class SamConfig:
    vision_config: EncoderConfig
    prompt_encoder_config: PromptConfig
    mask_decoder_config: MaskDecoderConfig

    @classmethod
    def read(cls, settings: Settings) -> Self:
        vision, prompt, decoder = (settings.section(f.name) for f in dataclasses.fields(cls))
        encoder = EncoderConfig.read(vision)
        width = encoder.output_channels
        for section, key, default, needed in (
            (vision, "num_pos_feats", 128, width / 2),
            (prompt, "hidden_size", 256, width),
            (prompt, "image_size", 1024, encoder.image_size),
            (prompt, "patch_size", 16, encoder.patch_size),
            (decoder, "hidden_size", 256, width),
        ):
            if section.size(key, default) != needed:
                section.refuse(key, f"{needed:g}, to fit the image encoder")
        return cls(encoder, PromptConfig.read(prompt), MaskDecoderConfig.read(decoder))


def _heads(settings: Settings, default: int, *widths: int) -> int:
    heads = settings.size("num_attention_heads", default)
    for width in widths:
        if width % heads:
            settings.refuse("num_attention_heads", f"a divisor of the attention's width, {width}")
    return heads
