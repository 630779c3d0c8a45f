"""Finds the class for a config's `model_type`."""

import pkgutil

from brojax.models._pretrained import Pretrained
from brojax.models._settings import Settings

_CLASSES = {
    "llama": "decoder:LanguageModel",
    "qwen2": "decoder:LanguageModel",
    "qwen3": "decoder:LanguageModel",
    "qwen3_next": "qwen3_next:HybridLanguageModel",
    "qwen3_5_text": "qwen3_next:HybridLanguageModel",
    "qwen3_5_moe_text": "qwen3_next:HybridLanguageModel",
    "qwen2_vl": "qwen_vl:QwenVL",
    "qwen2_5_vl": "qwen_vl:QwenVL",
    "qwen3_vl": "qwen_vl:QwenVL",
    "qwen3_5": "qwen_vl:QwenVL",
    "qwen3_5_moe": "qwen_vl:QwenVL",
    "sam": "sam:Sam",
}


def model_class(settings: Settings) -> type[Pretrained]:
    model_type = settings.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in _CLASSES:
        settings.refuse("model_type", f"one of {', '.join(_CLASSES)}")
    if settings.values.get("quantization_config") or settings.values.get("quantization"):
        raise ValueError("the checkpoint is quantised, and brojax needs one with float weights")
    return pkgutil.resolve_name(f"brojax.models.{_CLASSES[model_type]}")
