"""Finds the images and videos in chat messages, under the keys that people write them with."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from brojax.data._processor import Conversation

Part = Mapping[str, Any]

_UNSUPPORTED = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def replace_parts(
    conversation: Conversation, replace: Callable[[str, Part], list[Part]]
) -> Conversation:
    """A copy in which each part, in order, has become what `replace(kind, part)` returns."""

    def replaced(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(parts := message.get("content"), list | tuple):
            return message
        return {**message, "content": [new for old in parts for new in replace(_kind(old), old)]}

    return list(map(replaced, conversation))


def _kind(part: Part) -> str:
    """`text`, `image` or `video`. Tables of parts fill the keys that a part lacks with None."""
    if not isinstance(part, Mapping):
        raise TypeError(
            f"a message's content holds a {type(part).__name__}; it needs parts such as "
            '{"type": "text", "text": ...} and {"type": "image", "image": ...}'
        )
    given = (key for key in ("image", "image_url", "video", "text") if part.get(key) is not None)
    kind = str(part.get("type") or next(given, None)).removesuffix("_url")
    if kind not in ("text", "image", "video"):
        raise ValueError(f"a part of a message has the type {kind}; it needs text, image or video")
    if kind == "text" and not isinstance(part.get("text"), str):
        raise ValueError('a text part of a message needs a string under "text"')
    return kind


def source_of(part: Part) -> Any:
    """What an image part stands for, or None if it only marks a place."""
    if sizing := [key for key in _UNSUPPORTED if part.get(key) is not None]:
        raise ValueError(
            f"a part of a message sets {sizing[0]}; resize the image, or set one budget for all "
            "with the processor's min_pixels and max_pixels"
        )
    given = (part.get(key) for key in ("image", "video", "path", "url", "image_url"))
    source = next((source for source in given if source is not None), None)
    return local(source.get("url") if isinstance(source, Mapping) else source)


def local(source: Any) -> Any:
    """A `file:` address becomes a path. Nothing is ever fetched."""
    if isinstance(source, str) and source.startswith("file:"):
        return url2pathname(urlsplit(source).path)
    if name_of(source).startswith(("http:", "https:", "data:")):
        raise ValueError(
            f"{name_of(source)[:80]} is an address; save the image and give the file's path"
        )
    return source


def name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "an image"
