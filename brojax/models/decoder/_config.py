"""The settings of a decoder, and the layers that they stand for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array

from brojax import nn
from brojax.models._settings import Settings
from brojax.models.decoder._block import DecoderBlock
from brojax.models.decoder._inputs import prepare_text
from brojax.models.decoder._rotary import RotaryConfig

_WIDEST_HEAD = 2**16  # The rotary frequencies are computed before any tensor's shape is seen.
# What an omitted key means.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_QWEN2 = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Any] = {"llama": _LLAMA, "qwen2": _QWEN2, "qwen3": _QWEN2 | {"head_dim": 128}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Fields that share a name with a key of config.json share its meaning."""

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
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @classmethod
    def read(cls, settings: Settings, family: str, defaults: Any = None, **fields: Any) -> Self:
        """`family` is llama, qwen2 or qwen3. A relative of one passes what it has otherwise."""
        values = _DEFAULTS[family] | (defaults or {}) | dict(settings.values)
        settings = Settings(values, settings.path)
        settings.one_of("hidden_act", "silu", "swish")
        settings.one_of("attention_dropout", 0)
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
        if "windows" not in fields:
            fields["windows"] = (
                (None,) * layers if family == "llama" else _windows(settings, layers)
            )
        return cls(
            vocab_size=settings.size("vocab_size"),
            hidden_size=width,
            intermediate_size=settings.size("intermediate_size"),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=head_dim,
            rms_norm_eps=settings.number("rms_norm_eps", 1e-6),
            initializer_range=settings.number("initializer_range", 0.02),
            tie_word_embeddings=settings.flag("tie_word_embeddings"),
            pad_token_id=settings.integer("pad_token_id", None),
            eos_token_id=settings.integers("eos_token_id", ()),
            rotary=RotaryConfig.read(settings, head_dim),
            qkv_bias=family == "qwen2" or settings.flag("attention_bias"),
            output_bias=family != "qwen2" and settings.flag("attention_bias"),
            mlp_bias=family == "llama" and settings.flag("mlp_bias"),
            qk_norm=family == "qwen3",
            **fields,
        )

    def prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
        return prepare_text(arrays, self.vocab_size, self.pad_token_id, pad_to)

    @property
    def weight_init(self) -> jax.nn.initializers.Initializer:
        return jax.nn.initializers.normal(self.initializer_range)

    def build_norm(self, features: int, **options: Any) -> nn.RMSNorm:
        return nn.RMSNorm(features, epsilon=self.rms_norm_eps, **options)

    def build_block(self, index: int, **options: Any) -> DecoderBlock:
        """`options` are `dtype`, `param_dtype` and `rngs`."""
        norm = functools.partial(self.build_norm, **options)
        attention = nn.SelfAttention(
            self.hidden_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            causal=True,
            window=self.windows[index],
            use_bias=self.qkv_bias,
            use_output_bias=self.output_bias,
            qk_norm=norm if self.qk_norm else None,
            kernel_init=self.weight_init,
            **options,
        )
        mlp = nn.GatedMLP(
            self.hidden_size,
            self.intermediate_size,
            use_bias=self.mlp_bias,
            kernel_init=self.weight_init,
            **options,
        )
        return DecoderBlock(attention, mlp, functools.partial(norm, self.hidden_size))

    def auxiliary_loss(self, statistics: Sequence[Any]) -> Array | float:
        """What is added to the mean loss, given what each block reported."""
        return 0.0


def _windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
    window = settings.size("sliding_window", None) if settings.flag("use_sliding_window") else None
    first = settings.integer("max_window_layers", 0) if window else layers
    kinds = ["full_attention" if i < first else "sliding_attention" for i in range(layers)]
    kinds = settings.one_for_each("layer_types", kinds, "full_attention", "sliding_attention")
    if "sliding_attention" in kinds and not window:
        settings.refuse("use_sliding_window", "true, with a sliding_window, for these layer_types")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
