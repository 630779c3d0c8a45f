"""The settings of a hybrid, and the layers that they stand for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from jaxtyping import Array

from brojax import nn
from brojax.models._settings import Settings
from brojax.models.decoder import DecoderConfig
from brojax.models.qwen3_next._block import Qwen3NextBlock

MOST_EXPERTS = 4096  # Each has names of its own on disk, so a typo must not hang the loader.

# What an omitted key means.
_QWEN3_NEXT = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
_DEFAULTS = {
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT
    | {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    "qwen3_5_moe_text": _QWEN3_NEXT
    | {"vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    layers: frozenset[int]  # The others have a dense MLP.
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool
    balance_weight: float

    @classmethod
    def read(cls, settings: Settings, family: str, depth: int) -> Self | None:
        is_next = family == "qwen3_next"
        if family == "qwen3_5_text" or (is_next and settings.integer("num_experts") == 0):
            return None
        count, top_k = settings.size("num_experts"), settings.size("num_experts_per_tok")
        if count > MOST_EXPERTS:
            settings.refuse("num_experts", f"at most {MOST_EXPERTS}")
        if top_k > count:
            settings.refuse("num_experts_per_tok", f"at most num_experts, {count}")
        step = settings.size("decoder_sparse_step", 1) if is_next else 1
        dense = settings.integers("mlp_only_layers", ()) if is_next else ()
        balance_weight = settings.number("router_aux_loss_coef", 0.001)
        return cls(
            layers=frozenset(range(step - 1, depth, step)).difference(dense),
            num_experts=count,
            num_experts_per_tok=top_k,
            moe_intermediate_size=settings.size("moe_intermediate_size", 512),
            shared_expert_intermediate_size=settings.size("shared_expert_intermediate_size", 512),
            norm_topk_prob=not is_next or settings.flag("norm_topk_prob", True),
            balance_weight=balance_weight if settings.flag("output_router_logits") else 0.0,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridConfig(DecoderConfig):
    layer_types: tuple[str, ...]
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    fused_projections: bool
    experts: ExpertsConfig | None

    @classmethod
    def read(cls, settings: Settings, family: str, defaults: Any = None, **fields: Any) -> Self:
        """`family` is qwen3_next, qwen3_5_text or qwen3_5_moe_text."""
        values = _DEFAULTS[family] | (defaults or {}) | dict(settings.values)
        settings = Settings(values, settings.path)
        depth = settings.depth("num_hidden_layers")
        interval = settings.size("full_attention_interval", 4)
        kinds = "full_attention", "linear_attention"
        usual = [kinds[(i + 1) % interval > 0] for i in range(depth)]
        heads = settings.size("linear_num_value_heads", 32)
        key_heads = settings.size("linear_num_key_heads", 16)
        if heads % key_heads:
            settings.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {heads}")
        return super().read(
            settings,
            "qwen3",
            windows=(None,) * depth,
            layer_types=tuple(settings.one_for_each("layer_types", usual, *kinds)),
            linear_num_key_heads=key_heads,
            linear_num_value_heads=heads,
            linear_key_head_dim=settings.size("linear_key_head_dim", 128),
            linear_value_head_dim=settings.size("linear_value_head_dim", 128),
            linear_conv_kernel_dim=settings.size("linear_conv_kernel_dim", 4),
            fused_projections=family == "qwen3_next",
            experts=ExpertsConfig.read(settings, family, depth),
            **fields,
        )

    def build_norm(self, features: int, **options: Any) -> nn.RMSNorm:
        return super().build_norm(features, zero_centered=True, **options)

    def build_block(self, index: int, **options: Any) -> Qwen3NextBlock:
        block = Qwen3NextBlock(
            self.hidden_size,
            **self._mixer_options(index),
            **self._mlp_options(index),
            epsilon=self.rms_norm_eps,
            kernel_init=self.weight_init,
            **options,
        )
        block._rotary = self.rotary  # With its scaling, for a block that is called on its own.
        return block

    def auxiliary_loss(self, statistics: Sequence[Any]) -> Array | float:
        if self.experts is None or not self.experts.balance_weight:
            return 0.0
        return self.experts.balance_weight * nn.MixtureOfExperts.balance_loss(statistics)

    def _mixer_options(self, index: int) -> dict[str, Any]:
        if self.layer_types[index] == "full_attention":
            return {
                "full_attention": True,
                "num_heads": self.num_attention_heads,
                "num_key_heads": self.num_key_value_heads,
                "head_dim": self.head_dim,
                "attention_bias": self.qkv_bias,
            }
        return {
            "num_heads": self.linear_num_value_heads,
            "num_key_heads": self.linear_num_key_heads,
            "head_dim": self.linear_key_head_dim,
            "value_head_dim": self.linear_value_head_dim,
            "conv_size": self.linear_conv_kernel_dim,
            "fused_projections": self.fused_projections,
        }

    def _mlp_options(self, index: int) -> dict[str, Any]:
        if self.experts is None or index not in self.experts.layers:
            return {"hidden_features": self.intermediate_size}
        return {
            "hidden_features": self.experts.moe_intermediate_size,
            "num_experts": self.experts.num_experts,
            "top_k": self.experts.num_experts_per_tok,
            "renormalize": self.experts.norm_topk_prob,
            "shared_features": self.experts.shared_expert_intermediate_size,
        }
