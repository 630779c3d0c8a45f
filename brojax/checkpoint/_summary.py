"""What a checkpoint holds, read from its headers alone."""

from pathlib import Path
from typing import Any

from brojax.checkpoint._folder import CONFIG, locate, read_json, weight_files
from brojax.checkpoint._tensors import Stored, read_headers, stored_dtype


def summarize(source: str) -> tuple[dict[str, Any], list[Stored]]:
    """The config, and the tensors by name. Weights that are only on the hub stay there."""
    folder = locate(source)
    config = read_json(folder / CONFIG)
    try:
        tensors = list(read_headers(folder / name for name in weight_files(folder)).values())
    except FileNotFoundError:
        if Path(source).expanduser().is_dir():
            raise
        tensors = _headers_on_the_hub(source)
    return config, sorted(tensors, key=lambda tensor: tensor.name)


def _headers_on_the_hub(hub_id: str) -> list[Stored]:
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(hub_id).files_metadata.values()
    except errors.NotASafetensorsRepoError:
        raise ValueError(f"{hub_id} has no weights as safetensors") from None
    return [
        Stored(name, tuple(info.shape), stored_dtype(name, info.dtype))
        for file in files
        for name, info in file.tensors.items()
    ]
