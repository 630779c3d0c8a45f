"""The settings of a hybrid, and the layers that they stand for."""

import dataclasses
from typing import Any

from brojax import nn
from brojax.models._settings import Settings
from brojax.models.decoder._block import Mixer
from brojax.models.decoder._config import DecoderConfig
from brojax.models.decoder._families import QWEN3, Family

QWEN3_5 = QWEN3.but(
    {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    fixed={"fused_projections": False},
    slides=None,
)
QWEN3_5_MOE = QWEN3_5.but(
    {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    fixed={
        "fused_projections": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
        "norm_topk_prob": True,
    },
)
QWEN3_NEXT = QWEN3_5_MOE.but(
    {"vocab_size": 151936, "num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10},
    fixed={"fused_projections": True},
)
HYBRIDS = {"qwen3_next": QWEN3_NEXT, "qwen3_5_text": QWEN3_5, "qwen3_5_moe_text": QWEN3_5_MOE}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridConfig(DecoderConfig):
    families = HYBRIDS
    gated_attention = True

    layer_types: tuple[str, ...]
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    fused_projections: bool

    @classmethod
    def _fields(cls, settings: Settings, family: Family) -> dict[str, Any]:
        fields = super()._fields(settings, family)
        interval = settings.size("full_attention_interval", 4)
        kinds = "full_attention", "linear_attention"
        usual = [kinds[(i + 1) % interval > 0] for i in range(fields["num_hidden_layers"])]
        heads = settings.size("linear_num_value_heads", 32)
        key_heads = settings.size("linear_num_key_heads", 16)
        if heads % key_heads:
            settings.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {heads}")
        return fields | {
            "layer_types": tuple(settings.one_for_each("layer_types", usual, *kinds)),
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": settings.size("linear_key_head_dim", 128),
            "linear_value_head_dim": settings.size("linear_value_head_dim", 128),
            "linear_conv_kernel_dim": settings.size("linear_conv_kernel_dim", 4),
            "fused_projections": settings.flag("fused_projections"),
        }

    def build_norm(self, features: int, **options: Any) -> nn.RMSNorm:
        return super().build_norm(features, zero_centered=True, **options)

    def build_mixer(self, index: int, **options: Any) -> Mixer:
        if self.layer_types[index] == "full_attention":
            return super().build_mixer(index, **options)
        return nn.GatedDeltaNet(
            self.hidden_size,
            num_heads=self.linear_num_value_heads,
            num_key_heads=self.linear_num_key_heads,
            head_dim=self.linear_key_head_dim,
            value_head_dim=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            fused_projections=self.fused_projections,
            epsilon=self.rms_norm_eps,
            kernel_init=self.weight_init,
            **options,
        )
