"""The text of a row that is still growing."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """Decodes a token at a time, holding back those that end in the middle of a character."""

    def __init__(self, processor: Any, *, skip_special_tokens: bool) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer, self._skips = processor.tokenizer.backend_tokenizer, skip_special_tokens
        self._stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._held_back: list[int] = []

    def add(self, token: int) -> str:
        text = self._stream.step(self._tokenizer, token)
        self._held_back = [] if text else [*self._held_back, token]
        return text or ""

    def held_back(self) -> str:
        return self._tokenizer.decode(self._held_back, skip_special_tokens=self._skips)


class ReplyText:
    """A reply as it is shown: with no special token, and only up to a stop id or a stop string."""

    def __init__(self, processor: Any, stop_ids: Sequence[int], strings: Sequence[str]) -> None:
        self._stream = TextStream(processor, skip_special_tokens=True)
        self._stop_ids, self._strings, self._unsure = stop_ids, strings, ""

    def add(self, token: int) -> str:
        """The new text that cannot be a part of a stop string."""
        text = self._unsure + ("" if token in self._stop_ids else self._stream.add(token))
        sure = next((i for i in range(len(text)) if self._may_stop_at(text[i:])), len(text))
        self._unsure = text[sure:]
        return text[:sure]

    def finish(self) -> str:
        text = self._unsure + self._stream.held_back()
        return text[: min((text.index(s) for s in self._strings if s in text), default=None)]

    def _may_stop_at(self, rest: str) -> bool:
        return any(rest.startswith(s) or s.startswith(rest) for s in self._strings)
