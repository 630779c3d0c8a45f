"""Replies to a conversation as it grows, without reading its earlier turns again."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import PRNGKeyArray

from brojax.generation._choosing import Sampling
from brojax.generation._decoder import Decoder
from brojax.generation._loop import Loop, Request, Token
from brojax.generation._prompts import as_batch, cache_length, piece_widths
from brojax.generation._stopping import Stops
from brojax.models._language_model import Cache, LanguageModel


class Session:
    """Keeps the cache as it was after the last question, and decodes from a copy.

    A template may rewrite a reply once it is history, the reply's text may tokenise anew, and a
    recurrent state cannot be rewound. So each reply is read once more, with the next question.
    """

    def __init__(
        self, model: LanguageModel, sampling: Sampling, stops: Stops, key: PRNGKeyArray
    ) -> None:
        self._model, self._choosing = model, (sampling, stops, key)
        self._kept: tuple[Decoder, list[int], Cache] | None = None

    def reply(self, prompt: list[int], settled: int, max_new_tokens: int) -> Iterator[list[Token]]:
        """Each step's token. Later prompts are likely to begin with the first `settled` ids."""
        padding = next(piece_widths(self._model, as_batch(prompt)))
        length = cache_length(len(prompt) + max(max_new_tokens, padding))
        settled = min(settled, len(prompt) - 1)
        decoder, read, cache = self._take(prompt[:settled], length)
        if settled > read:
            cache = decoder.feed(cache, as_batch(prompt[read:settled])).cache
        self._kept = decoder, prompt[:settled], decoder.copy(cache)
        rows = decoder.feed(cache, as_batch(prompt[settled:]))
        request = Request(0, np.array(prompt), max_new_tokens)
        yield from Loop(decoder, rows, [request], *self._choosing)

    def _take(self, ids: list[int], length: int) -> tuple[Decoder, int, Cache]:
        """A cache, and how many of `ids` it holds. Feeding uses it up, and may be interrupted."""
        kept, self._kept = self._kept, None
        if kept is not None:
            decoder, held, cache = kept
            if decoder.length >= length and ids[: len(held)] == held:
                return decoder, len(held), cache
        decoder = Decoder(self._model, length)
        return decoder, 0, decoder.empty(1)
