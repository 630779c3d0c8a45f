"""The settings of a decoder, and the layers that they stand for."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array

from brojax import nn
from brojax.models._backbone import Backbone
from brojax.models._settings import Settings
from brojax.models.decoder._block import MLP, DecoderBlock, Mixer
from brojax.models.decoder._families import FAMILIES, Family
from brojax.models.decoder._rotary import RotaryConfig

_WIDEST_HEAD = 2**16  # The rotary frequencies are computed before any tensor's shape is seen.
MOST_EXPERTS = 4096  # Each has names of its own on disk, so a typo must not hang the loader.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    layers: frozenset[int]  # The others have a dense MLP.
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int | None
    norm_topk_prob: bool
    balance_weight: float

    @classmethod
    def read(cls, settings: Settings, usual: Mapping[str, Any], depth: int) -> Self | None:
        """`usual` are the family's defaults."""
        if "num_experts" not in usual or settings.integer("num_experts") == 0:
            return None
        count, top_k = settings.size("num_experts"), settings.size("num_experts_per_tok")
        if count > MOST_EXPERTS:
            settings.refuse("num_experts", f"at most {MOST_EXPERTS}")
        if top_k > count:
            settings.refuse("num_experts_per_tok", f"at most num_experts, {count}")
        step = settings.size("decoder_sparse_step", 1)
        dense = settings.integers("mlp_only_layers", ())
        balance_weight = settings.number("router_aux_loss_coef", 0.001)
        widths = "moe_intermediate_size", "shared_expert_intermediate_size"
        return cls(
            layers=frozenset(range(step - 1, depth, step)).difference(dense),
            num_experts=count,
            num_experts_per_tok=top_k,
            **{key: settings.size(key, usual.get(key)) for key in widths},
            norm_topk_prob=settings.flag("norm_topk_prob", usual.get("norm_topk_prob", False)),
            balance_weight=balance_weight if settings.flag("output_router_logits") else 0.0,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(Backbone.Config):
    """Fields that share a name with a key of config.json share its meaning."""

    families: ClassVar[Mapping[str, Family]] = FAMILIES
    gated_attention: ClassVar[bool] = False

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    initializer_range: float
    tie_word_embeddings: bool
    pad_token_id: int | None
    eos_token_id: tuple[int, ...]
    rotary: RotaryConfig
    windows: tuple[int | None, ...]  # For each layer.
    rotates: tuple[bool, ...]  # Likewise.
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    experts: ExpertsConfig | None
    attention_dropout: float = 0.0
    num_labels: int = 0  # These two are read for a classifier alone.
    problem_type: str | None = None

    @classmethod
    def read(cls, settings: Settings, family: Family | str) -> Self:
        """`family` may be the name of one of `families`."""
        family = cls.families[family] if isinstance(family, str) else family
        return cls(**cls._fields(family.filled(settings), family))

    @classmethod
    def _fields(cls, settings: Settings, family: Family) -> dict[str, Any]:
        def flag(answer_or_key: bool | str) -> bool:
            return settings.flag(answer_or_key) if isinstance(answer_or_key, str) else answer_or_key

        settings.one_of("hidden_act", "silu", "swish")
        settings.one_of("is_causal", True)
        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        key_heads = settings.size("num_key_value_heads", heads)
        if heads % key_heads:
            settings.refuse("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
        head_dim = settings.size("head_dim", width // heads)
        if head_dim > _WIDEST_HEAD:
            key = "head_dim" if settings.values.get("head_dim") else "hidden_size"
            settings.refuse(key, f"heads of at most {_WIDEST_HEAD} channels")
        layers = settings.depth("num_hidden_layers")
        return {
            "vocab_size": settings.size("vocab_size"),
            "hidden_size": width,
            "intermediate_size": settings.size("intermediate_size"),
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "head_dim": head_dim,
            "rms_norm_eps": settings.number("rms_norm_eps", 1e-6),
            "initializer_range": settings.number("initializer_range", 0.02),
            "tie_word_embeddings": settings.flag("tie_word_embeddings"),
            "pad_token_id": settings.integer("pad_token_id", None),
            "eos_token_id": settings.integers("eos_token_id", ()),
            "rotary": RotaryConfig.read(settings, head_dim),
            "windows": _windows(settings, family, layers),
            "rotates": tuple(family.rotates(settings, i) for i in range(layers)),
            "qkv_bias": flag(family.qkv_bias),
            "output_bias": flag(family.output_bias),
            "mlp_bias": flag(family.mlp_bias),
            "qk_norm": family.qk_norm,
            "experts": ExpertsConfig.read(settings, family.defaults, layers),
            "attention_dropout": settings.rate("attention_dropout"),
        }

    @property
    def context_length(self) -> int:
        return self.rotary.context_length

    @property
    def weight_init(self) -> jax.nn.initializers.Initializer:
        return jax.nn.initializers.normal(self.initializer_range)

    def build_norm(self, features: int, **options: Any) -> nn.RMSNorm:
        return nn.RMSNorm(features, epsilon=self.rms_norm_eps, **options)

    def build_block(self, index: int, **options: Any) -> DecoderBlock:
        """`options` are `dtype`, `param_dtype` and `rngs`."""
        # A seed's weights depend on this order.
        mixer, mlp = self.build_mixer(index, **options), self.build_mlp(index, **options)
        norm = functools.partial(self.build_norm, self.hidden_size, **options)
        return DecoderBlock(mixer, mlp, norm, rotates=self.rotates[index])

    def build_mixer(self, index: int, **options: Any) -> Mixer:
        return nn.SelfAttention(
            self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            causal=True,
            window=self.windows[index],
            use_bias=self.qkv_bias,
            use_output_bias=self.output_bias,
            qk_norm=functools.partial(self.build_norm, **options) if self.qk_norm else None,
            gated=self.gated_attention,
            dropout_rate=self.attention_dropout,
            kernel_init=self.weight_init,
            **options,
        )

    def build_mlp(self, index: int, **options: Any) -> MLP:
        width, experts = self.hidden_size, self.experts
        options["kernel_init"] = self.weight_init
        if experts is None or index not in experts.layers:
            return nn.GatedMLP(width, self.intermediate_size, use_bias=self.mlp_bias, **options)
        return nn.MixtureOfExperts(
            width,
            experts.moe_intermediate_size,
            num_experts=experts.num_experts,
            top_k=experts.num_experts_per_tok,
            renormalize=experts.norm_topk_prob,
            shared_features=experts.shared_expert_intermediate_size,
            **options,
        )

    def auxiliary_loss(self, statistics: Sequence[Any]) -> Array | float:
        """What is added to the mean loss, given what each block reported."""
        if self.experts is None or not self.experts.balance_weight:
            return 0.0
        return self.experts.balance_weight * nn.MixtureOfExperts.balance_loss(statistics)


def _windows(settings: Settings, family: Family, layers: int) -> tuple[int | None, ...]:
    if family.slides is None:
        return (None,) * layers
    is_on = settings.flag("use_sliding_window")
    window = settings.size("sliding_window", None) if is_on else None
    full, sliding = "full_attention", "sliding_attention"
    usual = [sliding if window and family.slides(settings, i) else full for i in range(layers)]
    kinds = settings.one_for_each("layer_types", usual, full, sliding)
    if sliding in kinds and not window:
        key, needs = ("sliding_window", "a size") if is_on else ("use_sliding_window", "true")
        settings.refuse(key, f"{needs} for these layer_types")
    return tuple(window if kind == sliding else None for kind in kinds)
