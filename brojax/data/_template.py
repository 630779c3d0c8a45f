"""The chat template: what it writes, with which variables, and the tokens that end its turns."""

import datetime
import functools
import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from brojax.data._calls import with_calls
from brojax.data._messages import Message, has_result

MARK = "7390418265"  # Stands in for a text. Digits outlast any filter that a template applies.
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "123456789", "name": "f", "arguments": {"x": MARK}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class Template:
    """A tokenizer's template as it is now. Its clock stands still, so all its texts agree."""

    def __init__(self, tokenizer: Any, now: datetime.datetime | None = None) -> None:
        self.tokenizer, self.now = tokenizer, now or datetime.datetime.now()
        sources = tokenizer.chat_template or ""
        self.source = "".join(sources.values()) if isinstance(sources, Mapping) else sources
        self._nests_calls = bool(re.search(r"""\.function\b|['"]function['"]""", self.source))

    @functools.cached_property
    def clock(self) -> str:
        """Jinja for a `strftime_now` that tells `now`, or nothing if the template has no use."""
        if "strftime_now" not in self.source:
            return ""
        codes = sorted(set(re.findall(r"(?<!\{)%-?[a-zA-Z]", self.source)))
        filters = "".join(f" | replace({code!r}, {self.now.strftime(code)!r})" for code in codes)
        return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, as_prompt: bool
    ) -> str:
        """A prompt ends with the start of the assistant's turn."""
        if any(map(has_result, messages)) and self._takes_results:
            messages = [
                m | {"content": json.loads(m["content"])} if has_result(m) else m for m in messages
            ]
        return self._written(messages, variables, as_prompt, self._takes_json)

    @functools.cached_property
    def _takes_results(self) -> bool:
        """Whether it writes a tool's result as JSON, when that is an object."""
        turns: list[Any] = [_QUESTION, _CALLING, {"role": "tool", "content": {"y": MARK}}]
        try:
            return json.dumps({"y": MARK}) in self._written(turns, {}, True, self._takes_json)
        except ValueError:
            return False

    @functools.cached_property
    def _takes_json(self) -> bool:
        """Whether a call's arguments have to be text, since an object fails or shows as Python."""
        if "arguments" not in self.source:
            return False
        try:
            return repr(_CALL["arguments"]) in self._written(
                [_QUESTION, _CALLING], {}, False, False
            )
        except ValueError as error:
            return "concatenate" in str(error)

    def _written(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        as_prompt: bool,
        as_json: bool,
    ) -> str:
        if not self.source:
            raise ValueError(
                "this checkpoint has no chat template; choose one with --chat-template, or "
                "load_processor's chat_template"
            )
        require_variables(self.tokenizer, variables)
        source = self.tokenizer.get_chat_template(None, variables.get("tools"))
        try:
            return self.tokenizer.apply_chat_template(
                [with_calls(m, nested=self._nests_calls, as_text=as_json) for m in messages],
                chat_template=self.clock + source,
                tokenize=False,
                add_generation_prompt=as_prompt,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid Jinja: {error}") from None
        except RecursionError:
            raise Refusal("this row, or the chat template, is nested too deeply") from None
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Refusal(f"the chat template refuses this row: {error}") from None

    @functools.cached_property
    def closing(self) -> str:
        """What the template writes after a reply."""
        return self._after_mark(_QUESTION, {"role": "assistant", "content": MARK})

    @functools.cached_property
    def _asking(self) -> str:
        """What it writes after the question of a prompt."""
        return self._after_mark(_QUESTION | {"content": MARK})

    @functools.cached_property
    def turn_ends(self) -> tuple[int, ...]:
        """The token that ends a reply, if one does, and another if it ends a tool call."""
        added = self.tokenizer.added_tokens_decoder

        def tokens_in(text: str) -> list[int]:
            ids = [i for i in self.tokenizer.encode(text, add_special_tokens=False) if i in added]
            visible = [i for i in ids if added[i].content.strip()]
            return [i for i in visible if added[i].special] or visible

        # Of several, the one that ends a question too.
        after_reply = tokens_in(self.closing)
        ends = [i for i in tokens_in(self._asking)[:1] if i in after_reply] or after_reply[:1]
        after_call = tokens_in(self._after_mark(_QUESTION, _CALLING))
        if ends and after_call and ends[0] not in after_call:
            ends.append(after_call[-1])
        return tuple(ends)

    def has_written(self, text: str) -> bool:
        """Whether a text has been through the template already."""
        if not text.lstrip().startswith(self._special_tokens):
            return False
        signs = [*self.tokenizer.convert_ids_to_tokens(list(self.turn_ends)), self._asking.strip()]
        return any(sign in text for sign in signs if sign)

    @functools.cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special)

    def _after_mark(self, *turns: Message) -> str:
        is_prompt = turns[-1]["role"] == "user"
        for opening in ([], [{"role": "system", "content": "!"}]):  # Some templates need one.
            try:
                return self.render([*opening, *turns], {}, as_prompt=is_prompt).partition(MARK)[2]
            except ValueError:  # A template that is never used must not get in the way.
                continue
        return ""


class Refusal(ValueError, jinja2.TemplateError):
    """The template does not take these messages."""


def with_defaults(source: Any, variables: Mapping[str, Any]) -> Any:
    """The template with defaults for its variables, which whatever renders it then uses."""
    if isinstance(source, Mapping):
        return {name: with_defaults(text, variables) for name, text in source.items()}
    lines = (
        f"{{% if {name} is not defined or {name} is none %}}"
        f"{{% set {name} = {json.loads(json.dumps(value, allow_nan=False))!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
    )
    return "".join(lines) + source


def require_variables(tokenizer: Any, names: Iterable[str]) -> None:
    if taken := _options(type(tokenizer).apply_chat_template).intersection(names):
        raise ValueError(
            f"chat_template_kwargs holds {min(taken)}, which is an option of transformers and no "
            "variable of a template"
        )


@functools.cache
def _options(apply_chat_template: Any) -> frozenset[str]:
    names = inspect.signature(apply_chat_template).parameters
    return frozenset(names) - {"tools", "documents"} | {"messages"}
