"""Finds the processor for a checkpoint."""

from typing import Any

from brojax.checkpoint._folder import CONFIG, Source, locate, read_json
from brojax.data._processor import TextProcessor
from brojax.data._sam_processor import SamProcessor
from brojax.data._vision_processor import VisionProcessor
from brojax.models._settings import Settings
from brojax.models.qwen_vl._config import MODEL_TYPES, read_config


def load_processor(
    source: Source,
    *,
    revision: str | None = None,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> Any:
    """Load what turns text, chat messages and images into the arrays that `prepare` takes.

    Args:
        source: a Hugging Face folder or hub id.
        min_pixels, max_pixels: for Qwen-VL, the range that an image's area is scaled into. By
            default it is the checkpoint's.
    """
    folder = locate(source, revision)
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if config.get("model_type") in MODEL_TYPES:
        return VisionProcessor(folder, read_config(Settings(config)), min_pixels, max_pixels)
    if min_pixels is not None or max_pixels is not None:
        raise ValueError(f"{source} is no Qwen-VL, so it has no pixel budget to set")
    if config.get("model_type") == "sam":
        return SamProcessor._of_folder(folder)
    return TextProcessor(folder)
