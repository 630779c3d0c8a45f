"""Reads the parts of a message, in a prompt or a row, under the keys that people write."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from brojax.data._fields import Fields, is_blank


def take_kind(part: Fields) -> tuple[str, str]:
    """Its plain type, such as `image`, and that type as it was written, such as `image_url`."""
    untyped = (key for key in ("image", "image_url", "video", "audio") if part.holds(key))
    written = str(part.take("type") or next(untyped, "text")).lower()
    return written.removeprefix("input_").removeprefix("output_").removesuffix("_url"), written


def take_source(part: Fields, kind: str) -> Any:
    """What an image or a video stands for, or None if the part only marks a place."""
    if sizing := part.key("min_pixels", "max_pixels", "resized_height", "resized_width"):
        raise ValueError(
            f"a part of a message sets {sizing}; resize the {kind}, or set one budget for all, "
            "with load_processor's max_pixels or with --max-pixels"
        )
    source = part.take(kind, "image", "path", "url", "image_url", "value")
    source = source["url"] if isinstance(source, Mapping) and "url" in source else source
    return None if is_blank(source) else source


def local(source: Any) -> Any:
    """A `file:` address becomes a path. Nothing is ever fetched."""
    if isinstance(source, str) and source.startswith("file:"):
        return url2pathname(urlsplit(source).path)
    if name_of(source).startswith(("http:", "https:", "data:")):
        raise ValueError(
            f"{name_of(source)[:80]} is an address; save it as a file and give that file's path"
        )
    return source


def name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "an image"
