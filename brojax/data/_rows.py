"""Turns each form of training row into a plain text or a conversation."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from brojax.data._media_parts import local

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "developer", "ipython")}
_ROLES |= {"human": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_FORMS = "text, messages, conversations, prompt and completion, or instruction and output"


class Plain(NamedTuple):
    """A text that is taken as it is. Without a prompt, all of it is learnt."""

    prompt: str | None
    text: str


class Chat(NamedTuple):
    """Messages as a chat template takes them. A reply with the `weight` 0 is not learnt."""

    messages: list[Message]
    variables: dict[str, Any]  # Of the template.
    images: list[Any]


def parse_row(row: Any, folder: Path, *, templated: bool) -> Plain | Chat:
    """With `templated`, a prompt and its completion are two turns of a conversation."""
    fields = _fields(row, "the row")
    images = _listed(fields, "images", "image")

    if (key := _key(fields, "messages", "conversations", "conversation")) is not None:
        messages = _messages(fields[key], key)
    elif "prompt" in fields and _key(fields, "completion", "response"):
        messages = _history(fields) + _turn(fields, "prompt", "user", weight=0)
        messages += _turn(fields, _key(fields, "completion", "response") or "", "assistant")
    elif "instruction" in fields and _key(fields, "output", "response"):
        messages = _alpaca(fields)
    elif "text" in fields and not images:
        return Plain(None, _text(fields, "text"))
    else:
        found = ", ".join(fields) or "no field with a value"
        raise ValueError(
            f"the row has {found}; it needs {_FORMS.removeprefix('text, ' * bool(images))}"
        )

    if _listed(fields, "videos", "video"):
        raise ValueError("the row has a video; a row to train on holds only text and images")
    if fields.get("system") and not any(m["role"] == "system" for m in messages):
        messages.insert(0, {"role": "system", "content": _text(fields, "system")})
    images = [_located(image, folder) for image in _place_images(messages, images)]
    if key is None and not templated and not images and not fields.get("history"):
        *prompt, reply = (message["content"] for message in messages)
        if "prompt" not in fields or isinstance(fields["prompt"], str):
            return Plain("\n\n".join(prompt) + "\n\n" * ("prompt" not in fields), reply)
    return Chat(messages, _template_variables(fields), images)


def _template_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """A table holds these as JSON text, or fills the keys that a row lacks with None."""
    tools, others = (
        json.loads(value) if value and isinstance(value, str) else value
        for value in map(fields.get, ("tools", "chat_template_kwargs"))
    )
    if not isinstance(others := others or {}, Mapping):
        raise ValueError(f"chat_template_kwargs is {_described(others)}; it needs to be an object")
    variables = {name: value for name, value in others.items() if value is not None}
    return variables | ({"tools": tools} if tools else {})


def _alpaca(fields: dict[str, Any]) -> list[Message]:
    def get(*names: str) -> str:
        return _text(fields, key) if (key := _key(fields, *names)) else ""

    question = "\n\n".join(filter(None, (get("instruction"), get("input", "context"))))
    answer = get("output", "response")
    last = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return _history(fields) + last


def _history(fields: dict[str, Any]) -> list[Message]:
    history = fields.get("history", [])
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise ValueError("history needs to be a list of [question, answer] pairs")
    turns = [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _messages(turns, "history")


def _turn(fields: dict[str, Any], key: str, role: str, **extra: Any) -> list[Message]:
    if not isinstance(fields[key], list):
        return [{"role": role, "content": _text(fields, key)}]
    return [message | extra for message in _messages(fields[key], key)]


def _messages(value: Any, key: str) -> list[Message]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{key} is {_described(value)}; it needs to be a list of messages")
    return [_message(item, f"message {number}") for number, item in enumerate(value, 1)]


def _message(item: Any, name: str) -> Message:
    fields = _fields(item, name)
    role, content = _first(fields, "role", "from"), _first(fields, "content", "value")
    if str(role).strip().lower() not in _ROLES:
        raise ValueError(f"{name} has the role {role!r}; it needs system, user, assistant or tool")
    if content is None and not fields.get("tool_calls"):
        raise ValueError(f"{name} has no content")
    if isinstance(content, list):
        content = [_part(part, name) for part in content]
    elif not isinstance(content, str | None):
        raise ValueError(f"{name} has {_described(content)} as its content; it needs text")
    rest = {key: value for key, value in fields.items() if key not in ("from", "value")}
    return rest | {"role": _ROLES[role.strip().lower()], "content": content or ""}


def _part(part: Any, name: str) -> dict[str, Any]:
    fields = _fields({"text": part} if isinstance(part, str) else part, f"a part of {name}")
    kind = str(fields.get("type", "image" if "image" in fields else "text")).lower()
    if kind == "text" and "text" in fields:
        return {"type": "text", "text": _text(fields, "text")}
    if kind not in ("image", "image_url"):
        raise ValueError(f"{name} has a part of the type {kind!r}; it needs a text or an image")
    image = _first(fields, "image", "path", "url", "image_url")
    return {"type": "image", "image": image.get("url") if isinstance(image, Mapping) else image}


def _place_images(messages: list[Message], listed: list[Any]) -> list[Any]:
    """Leave a bare part where each image stands, and return the images in that order.

    Those that the row lists fill its empty image parts and `<image>` marks or, if it has none,
    open the first question.
    """
    parts = [_as_parts(message["content"], marks=bool(listed)) for message in messages]
    places = [part for content in parts for part in content if part["type"] == "image"]
    empty = [part for part in places if part.get("image") is None]
    questions = [c for c, message in zip(parts, messages, strict=True) if message["role"] == "user"]
    if listed and not places and questions:
        questions[0][:0] = places = empty = [{"type": "image"} for _ in listed]
    if len(empty) != len(listed):
        raise ValueError(f"the row lists {len(listed)} images, and has places for {len(empty)}")
    for part, image in zip(empty, listed, strict=True):
        part["image"] = image

    for message, content in zip(messages, parts, strict=True):
        if all(part["type"] == "text" for part in content):
            message["content"] = "".join(part["text"] for part in content)
        elif message["role"] == "assistant":
            raise ValueError("a reply holds an image, which a model cannot learn to write")
        else:
            message["content"] = content
    return [part.pop("image") for part in places]


def _as_parts(content: str | list[dict[str, Any]], *, marks: bool) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return [
            piece
            for part in content
            for piece in (_as_parts(part["text"], marks=marks) if "text" in part else [part])
        ]
    pieces = re.split("(<image>)", content) if marks else [content]
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


def _located(image: Any, folder: Path) -> Any:
    if not isinstance(image, str | os.PathLike):
        if not hasattr(image, "size"):  # Pillow images and arrays have one.
            raise ValueError(f"an image is {_described(image)}; it needs to be a file's path")
        return image
    name = local(os.fspath(image).removeprefix("file://"))
    for spelling in (name, name.replace("\\", "/")):  # As written on Windows.
        if (path := folder / Path(spelling).expanduser()).is_file():
            return path
    raise ValueError(f"there is no image file {name}, looking from {folder}")


def _fields(item: Any, name: str) -> dict[str, Any]:
    """Keys in lower case. A dataset fills the fields that a row lacks with None."""
    if not isinstance(item, Mapping):
        raise ValueError(f"{name} is {_described(item)}; it needs to be an object with fields")
    fields: dict[str, Any] = {}
    for key, value in item.items():
        key = str(key).strip().lower()
        if value is not None and fields.setdefault(key, value) is not value:
            raise ValueError(f"{name} has the key {key!r} twice, in different spellings")
    return fields


def _key(fields: dict[str, Any], *names: str) -> str | None:
    return next((name for name in names if name in fields), None)


def _first(fields: dict[str, Any], *names: str) -> Any:
    return fields.get(_key(fields, *names) or "")


def _listed(fields: dict[str, Any], *names: str) -> list[Any]:
    """One item or several. A table gives a row that has none an empty string."""
    value = _first(fields, *names)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or (isinstance(value, str) and not value) else [value]


def _text(fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields[key], str):
        raise ValueError(f"{key} is {_described(fields[key])}; it needs to be text, in quotes")
    return fields[key]


def _described(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 40 else f"{shown[:37]}..."
