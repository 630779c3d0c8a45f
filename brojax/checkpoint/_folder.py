"""Finds a checkpoint's folder, and reads the files in it that are not weights."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brojax.checkpoint._atomic import complete_replacement

Source = str | os.PathLike[str]

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")
# What a save copies: the config, and the tokenizer's and processor's files.
COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)


def locate(source: Source, revision: str | None = None) -> Path:
    """The folder that `source` names. Of a hub id, it downloads all but the weights."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, and only a hub id can have a revision")
        complete_replacement(folder)
        if (folder / "adapter_config.json").exists() and not (folder / CONFIG).exists():
            raise FileNotFoundError(
                f"{folder} holds an adapter and no model; pass the merged model, or give the "
                "adapter to load_lora"
            )
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{source} is a file; pass the checkpoint's folder or a hub id")
    if not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {source}")

    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():  # These files are small.
        return _download(source, revision, [*COMPANIONS, INDEX])


def fetch_weights(source: Source, folder: Path) -> None:
    """If `locate` found `source` on the hub, download the weights that its folder still lacks."""
    if Path(source).expanduser().is_dir():
        return
    names = weight_files(folder) if (folder / INDEX).exists() else [WEIGHTS]
    if missing := [name for name in names if not (folder / name).exists()]:
        _download(str(source), folder.name, missing)  # A snapshot is named after its commit.


def weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files that hold the model. As in transformers, one file wins."""
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if (folder / INDEX).exists():
        return shard_files(folder)
    if pickles := [path.name for pattern in PICKLES for path in folder.glob(pattern)]:
        raise ValueError(
            f"{folder} has its weights only as a pickle ({pickles[0]}), which can run code; "
            "brojax needs them as safetensors"
        )
    raise FileNotFoundError(
        f"{folder} has neither {WEIGHTS} nor {INDEX}; brojax reads only safetensors, never a pickle"
    )


def shard_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{folder / INDEX} has no weight_map")
    for name in weight_map.values():
        if not (
            isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")
        ):
            raise ValueError(f"{folder / INDEX} names {name!r}, not a safetensors file beside it")
    return sorted(set(weight_map.values()))


def companion_files(folder: Path) -> list[str]:
    paths = sorted(path for pattern in COMPANIONS for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths]


def read_companions(folder: Path) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, (folder / name).read_bytes()) for name in companion_files(folder))


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    return parse_json(path.read_bytes(), path)


def parse_json(text: bytes, path: Source) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def _download(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        # The hub's later lines are advice on tokens, or a request's id.
        reason = re.split(r"\n|\(Request ID", str(error).strip())[0].strip()
        raise FileNotFoundError(
            f"{hub_id} is no folder here, and could not be fetched from the hub: {reason}"
        ) from error
