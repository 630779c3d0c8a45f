"""The relatives of Llama: what each one's config.json leaves unsaid."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from brojax.models._settings import Settings

LayerRule = Callable[[Settings, int], bool]  # Whether something holds for the layer of this index.


def _every_layer(settings: Settings, index: int) -> bool:
    return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How to read one `model_type`.

    Attributes:
        defaults: what an omitted key means. A family with `num_experts` here has experts.
        fixed: values that hold whatever the config says, since transformers does not read them.
        spellings: a second name of a key, with the first.
        qkv_bias, output_bias, mlp_bias: the answer, or the key that gives it.
        rotates: the layers whose attention has rotary positions.
        slides: the layers that see only a window, if there is one and no `layer_types` say which.
    """

    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    qk_norm: bool = False
    rotates: LayerRule = _every_layer
    slides: LayerRule | None = None

    def but(self, defaults: Mapping[str, Any], **changes: Any) -> Self:
        """A relative. Its `defaults` are laid over these, and other changes replace."""
        return dataclasses.replace(self, defaults={**self.defaults, **defaults}, **changes)

    def filled(self, settings: Settings) -> Settings:
        """`settings` with all that goes without saying."""
        values = dict(settings.values)
        for other, key in self.spellings.items():
            if (value := settings.integer(other, None)) is not None:
                if settings.integer(key, value) != value:
                    settings.refuse(other, f"the same as {key}, which is another name for it")
                values[key] = value
        return Settings({**self.defaults, **values, **self.fixed}, settings.path)


def _later_layers(settings: Settings, index: int) -> bool:
    return index >= settings.integer("max_window_layers", 0)


def _every_other_early_layer(settings: Settings, index: int) -> bool:
    return index % 2 == 0 and not _later_layers(settings, index)


def _has_rope(settings: Settings, index: int) -> bool:
    if settings.values.get("no_rope_layers") is None:
        return (index + 1) % settings.size("no_rope_layer_interval", 4) > 0
    # Despite the name, 1 marks a layer that rotates. A model cut short keeps its longer list.
    marks = settings.integers("no_rope_layers")
    if index >= len(marks) or marks[index] not in (0, 1):
        settings.refuse("no_rope_layers", "a 0 or a 1 for each layer")
    return marks[index] == 1


LLAMA = Family(
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    },
    mlp_bias="mlp_bias",
)
MISTRAL = LLAMA.but(
    {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    fixed={"use_sliding_window": True},
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    slides=_every_layer,
)
SMOLLM3 = LLAMA.but(
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
        "eos_token_id": 128001,
    },
    rotates=_has_rope,
    slides=lambda settings, index: not _has_rope(settings, index),
)

_QWEN = LLAMA.but(
    {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "eos_token_id": None,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    mlp_bias=False,
    slides=_later_layers,
)
QWEN2 = _QWEN.but({}, qkv_bias=True, output_bias=False)
QWEN3 = _QWEN.but({"head_dim": 128}, qk_norm=True)
QWEN2_MOE = QWEN2.but(
    {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    qkv_bias="qkv_bias",
    slides=_every_other_early_layer,
)
QWEN3_MOE = _QWEN.but(
    {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    fixed={"layer_types": None, "shared_expert_intermediate_size": None},
    spellings={"num_local_experts": "num_experts"},
    qk_norm=True,
    slides=_every_layer,
)

FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "smollm3": SMOLLM3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
}
