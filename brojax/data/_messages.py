"""Brings messages into the one form that chat templates take.

A message has a `role` (system, user, assistant or tool) and a `content`, which is text or, where
it holds media, a list of parts. A reply may have reasoning, `tool_calls` whose arguments are
objects, and the `weight` 0, which keeps it from being learnt.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from brojax.data._calls import read_calls, stray_keys, with_object
from brojax.data._fields import Fields, as_json, as_text, described, is_blank, unpacked
from brojax.data._media_parts import take_kind, take_source
from brojax.data._videos import Video, take_video

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers passes on any of them.

_API_ROLES = {"developer": "system", "ipython": "tool", "function": "tool"}
_SPELLINGS = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "tool": ("tool", "observation", "tool_response", "function_response"),
    "call": ("function_call", "tool_call"),  # A reply whose content is its calls, as JSON.
}
_ROLES = _API_ROLES | {name: role for role, names in _SPELLINGS.items() for name in names}
_IN_PAIRS = _ROLES | dict.fromkeys(("input", "question", "query"), "user")
_IN_PAIRS |= dict.fromkeys(("output", "answer", "response"), "assistant")
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training", "step_loss_mask")
_THOUGHT = re.compile(r"\s*+(?:<think>)?(.*?)</think>\s*", re.DOTALL)
_BEFORE_CALLS = re.compile(r"\s*+(?![\[{])(?:.*?(?=<tool_call>)|<think>.*?</think>)", re.DOTALL)


class Result(str):
    """What a tool returned as an object or a list, in JSON."""


def normalised(message: Any) -> Any:
    """What training and prompts do alike: OpenAI's form becomes that of transformers."""
    if not isinstance(message, Mapping):
        return message
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("role") in _API_ROLES:
        message["role"] = _API_ROLES[message["role"]]
    calls = message.pop("tool_calls", None)
    if not calls and (call := message.pop("function_call", None)):
        calls = [call]
    if calls:
        message = {"content": ""} | message | {"tool_calls": list(map(with_object, calls))}
    parts = message.get("content")
    if message.get("role") == "tool" and _is_data(parts):
        message["content"] = Result(as_json(parts, "a tool's result"))
    elif isinstance(parts, list | tuple) and all(map(_is_text, parts)):
        message["content"] = "".join(part["text"] for part in parts)
    return message


def has_result(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), Result)


def split_reasoning(reply: Message) -> tuple[str, Message]:
    """A reply's reasoning, from a field or from between <think> tags, and the reply without it."""
    thoughts = [reply[key] for key in REASONING if key in reply]
    bare = {key: value for key, value in reply.items() if key not in REASONING}
    if not thoughts and (inline := _THOUGHT.match(reply["content"])):
        thoughts, bare["content"] = [inline[1]], reply["content"][inline.end() :]
    return "".join(thoughts[:1]).strip(), bare


def read_messages(value: Any, key: str) -> list[Message]:
    """The messages of a row to train on, in any of the forms that data sets have."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = unpacked(value, key)
    if isinstance(value, Mapping) and value and all(isinstance(v, list) for v in value.values()):
        # A table may hold a list of objects as an object of lists.
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list):
        raise ValueError(f"{key} is {described(value)}; it needs to be a list of messages")

    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        for fields in _turns(Fields(item, f"message {number}")):
            message = _message(fields, f"message {number}")
            if message["role"] != "call":
                messages.append(message)
            elif messages and _carries_on(messages[-1], message):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
            else:
                messages.append(message | {"role": "assistant"})
    return messages


def is_learnt(fields: Fields, name: str, keys: Sequence[str] = _WEIGHTS) -> bool:
    """Take out the fields that say whether a reply, or a row, is to be learnt."""
    weights = {key: fields.pop(key) for key in keys if key in fields}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise ValueError(
                f"{name} has the {key} {described(weight)}; it needs to be 0 or 1, without quotes"
            )
    return all(weights.values())


def _turns(fields: Fields) -> list[Fields]:
    """A message, or the two of a pair such as {"human": ..., "assistant": ...}."""
    if not fields or not fields.keys() <= _IN_PAIRS.keys():
        return [fields]
    keys = sorted(fields.rest(), key=lambda key: list(_SPELLINGS).index(_IN_PAIRS[key]))
    return [Fields({"role": _IN_PAIRS[key], "content": fields[key]}, key) for key in keys]


def _message(fields: Fields, name: str) -> Message:
    given, content = fields.take("role", "from"), fields.take("content", "value")
    if (role := _ROLES.get(str(given).strip().lower())) is None:
        raise ValueError(f"{name} has the role {given!r}; it needs system, user, assistant or tool")
    calls = read_calls(fields.take("tool_calls", "function_call"), name)
    if is_blank(content) and fields.holds("refusal"):
        content = fields.take("refusal")
    if content is None and not calls:
        raise ValueError(f"{name} has no content")

    if role == "call":
        words = ""
        if isinstance(content, str) and (opening := _BEFORE_CALLS.match(content)):
            words, content = opening[0].strip(), content[opening.end() :]
        calls, content = calls + read_calls(content, name), words
        if not calls:
            raise ValueError(f"{name} has the role {given}, and holds no call")
    elif role == "tool" and _is_data(content):
        content = Result(as_json(content, name))
    elif isinstance(content, list) or (isinstance(content, Mapping) and "type" in content):
        parts = [
            _part(p, fields, name) for p in (content if isinstance(content, list) else [content])
        ]
        content = [part for part in parts if part["type"] in ("text", "image", "video")]
        calls += [call for part in parts for call in part.get("calls", ())]
        if thoughts := [part["thought"] for part in parts if "thought" in part]:
            fields[REASONING[0]] = _joined([*thoughts, fields.take_text(REASONING[0])])
    else:
        content = as_text("" if content is None else content, f"the content of {name}")

    if role in ("assistant", "call"):
        names = [key for key in REASONING if key in fields]
        fields |= dict.fromkeys(names, _joined(map(fields.take_text, names)))
        if not is_learnt(fields, name):
            fields["weight"] = 0
    elif calls:
        raise ValueError(f"{name} has tool calls and the role {given}; only a reply can call")
    else:
        for key in _WEIGHTS:  # It is not learnt in any case.
            fields[key] = fields.get(key) or None
    fields["tool_calls"] = calls
    fields |= {f"tool_calls.{key}": True for call in calls for key in stray_keys(call)}
    return fields.rest() | {"role": role, "content": content}


def _joined(thoughts: Iterable[str]) -> str:
    """Some APIs repeat a thought under each of its names."""
    return "\n".join(filter(None, dict.fromkeys(thoughts)))


def _carries_on(before: Message, call: Message) -> bool:
    """A model that ended its turn before a call would never make it, so the two are one reply."""
    adds_nothing_else = not call["content"] and call.keys().isdisjoint(REASONING)
    same_weight = before.get("weight") == call.get("weight")
    return before["role"] == "assistant" and adds_nothing_else and same_weight


def _part(given: Any, message: Fields, name: str) -> dict[str, Any]:
    """Its other fields pass to the `message`, among whose own they are named as ignored."""
    fields = Fields({"text": given} if isinstance(given, str) else given, f"a part of {name}")
    plain, kind = take_kind(fields)
    if plain == "image":
        part = {"image": take_source(fields, plain)}
    elif plain == "video":
        source = take_source(fields, plain)
        part = {"video": source if isinstance(source, Video) else take_video(fields, source)}
    elif plain == "tool_call" and "value" in fields:
        part = {"calls": read_calls(fields.pop("value"), name)}
    elif plain not in ("text", "reasoning", "thinking"):
        raise ValueError(f"{name} has a part of the type {kind!r}; it needs text, image or video")
    elif key := fields.key(plain, "text", "value", "content"):
        part = {"text" if plain == "text" else "thought": fields.take_text(key)}
    else:
        raise ValueError(f'{name} has a {plain} part with nothing under "text"')
    message |= {f"content.{key}": True for key in fields.rest()}
    return {"type": plain} | part


def _is_text(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type", "text") == "text"
        and isinstance(part.get("text"), str)
    )


def _is_data(content: Any) -> bool:
    """Whether a tool's result is JSON, as opposed to text or parts."""
    if not isinstance(content, list):
        return isinstance(content, Mapping)
    kinds = ("text", "image", "image_url", "input_text", "output_text", "video", "audio")
    return not content or not all(
        isinstance(p, Mapping) and p.get("type") in kinds for p in content
    )
