"""Finds the replies in a rendered conversation, with no help from the chat template.

Searching for a reply's words fails when a question quotes them. Rendering ever longer beginnings
fails for templates such as Qwen3's, which write a turn in another way once it is no longer the
last. So the conversation is rendered with a mark in place of a reply, and compared with itself.
"""

import os
from collections.abc import Callable, Collection

from brojax.data._rows import Message

Span = tuple[int, int]
Render = Callable[[list[Message]], str]

_MARK = "\U0010fffd"  # A character for private use.


def render_with_replies(messages: list[Message], render: Render) -> tuple[str, list[Span]]:
    """The text, and where in it each reply to be learnt starts and ends."""
    replies = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not replies:
        return "", []
    text = render(messages)
    around = render(_marked(messages, set(replies))).split(_MARK)
    spans = _verbatim_spans(text, around, [messages[index]["content"] for index in replies])
    if spans is None:  # The template adds reasoning or tool calls, or edits the replies.
        marked = (render(_marked(messages, {index})) for index in replies)
        spans = [_difference(text, other) for other in marked if other != text]
    elif any(messages[index].get("tool_calls") for index in replies):
        raise ValueError("a reply has tool_calls, which this model's chat template leaves out")
    return text, spans


def _marked(messages: list[Message], replies: Collection[int]) -> list[Message]:
    mark = {"role": "assistant", "content": _MARK}
    return [mark if index in replies else message for index, message in enumerate(messages)]


def _verbatim_spans(text: str, around: list[str], replies: list[str]) -> list[Span] | None:
    if len(around) != len(replies) + 1:
        return None
    for written in (replies, [reply.strip() for reply in replies]):
        if "".join(map(str.__add__, around, [*written, ""])) == text:
            spans, end = [], 0
            for before, reply in zip(around, written, strict=False):
                start = end + len(before)
                spans.append((start, end := start + len(reply)))
            return spans
    return None


def _difference(text: str, other: str) -> Span:
    start = len(os.path.commonprefix([text, other]))  # noqa: RUF071
    return start, len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
