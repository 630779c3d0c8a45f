"""Prepared batches to the rows that the loop decodes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from brojax._target import target
from brojax.generation._choosing import Sampling, require_draws_by_row
from brojax.generation._decoder import Decoder, Rows
from brojax.generation._loop import Loop, Request, Token
from brojax.generation._stopping import Stops
from brojax.models._language_model import LanguageModel
from brojax.ops._checks import Checks

Batch = dict[str, np.ndarray]

_SHORTEST_CACHE = 1024  # Caches are a power of two long, so that few sizes are ever compiled.
_SHORTEST_OF_MANY, _MANY = 256, 16  # Or short prompts would spend their time clearing memory.


class Prompts:
    """The checked rows of one prepared batch, or of several.

    It keeps only their ids, so a sequence that makes each batch on request holds few pixels.
    """

    def __init__(
        self, model: LanguageModel, batch: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        if not isinstance(model, LanguageModel):
            raise TypeError(
                f"generate takes a language model, and got a {type(model).__name__}, which has no "
                "head that predicts tokens"
            )
        self.model, self.is_list = model, isinstance(batch, Sequence)
        self.batches = batch if isinstance(batch, Sequence) else [batch]
        self.ids: list[Int[np.ndarray, " T"]] = []
        self._widest = self._with_padding = 0
        for one in map(_checked, self.batches):
            self.ids += _real_ids(one)
            self._widest = max(self._widest, one["input_ids"].shape[1])
            self._with_padding = max(self._with_padding, sum(piece_widths(model, one)))
        Checks("generate").require(self.ids, "batch", "is empty", "at least one prompt")

    def decode(
        self,
        max_new_tokens: Sequence[int],
        sampling: Sampling,
        stops: Stops,
        key: PRNGKeyArray,
        *,
        samples: int = 1,
        slots: int | None = None,
    ) -> Iterator[list[Token]]:
        """Each step's tokens. Every prompt has its own limit, of at least one token."""
        count = len(self.ids) * samples
        if slots is None:
            slots = (16 if target().is_cpu else 64) if self.is_list else count
        slots = min(slots, count)
        if slots < count and sampling.temperature > 0:
            require_draws_by_row(key)
        is_one_batch = not self.is_list and samples == 1 and slots == count
        shortest = _SHORTEST_CACHE if is_one_batch or slots < _MANY else _SHORTEST_OF_MANY
        needed = max(self._with_padding, self._widest + max(max_new_tokens))
        decoder = Decoder(self.model, cache_length(needed, shortest))
        requests: Any = map(Request, range(count), self.ids, max_new_tokens)
        if is_one_batch:
            rows = decoder.feed(decoder.empty(count), _checked(self.batches[0]))
        else:
            requests = self._fed_singly(decoder, requests, samples)
            first = next(requests)
            rows = Rows(jnp.tile(first.fed.logits, (slots, 1)), decoder.empty(slots))
            requests = itertools.chain([first], requests)
        return iter(Loop(decoder, rows, requests, sampling, stops, key, refills=slots < count))

    def _fed_singly(
        self, decoder: Decoder, requests: Iterator[Request], samples: int
    ) -> Iterator[Request]:
        singles = (row for one in self.batches for row in _single_rows(self.model, _checked(one)))
        for request, single in zip(requests, singles, strict=True):
            fed = decoder.feed(decoder.empty(1), single)
            for sample in range(samples):
                yield request._replace(row=request.row * samples + sample, fed=fed)


def check_room(
    model: LanguageModel, length: int, max_new_tokens: int, where: str = "generate"
) -> None:
    if length + max_new_tokens > (context := model.config.context_length):
        raise ValueError(
            f"{where}: a prompt of {length} tokens and {max_new_tokens} new ones exceed the "
            f"model's context of {context} tokens"
        )


def piece_widths(model: LanguageModel, batch: Batch) -> Iterator[int]:
    """A cache needs room for each piece's padding too."""
    return (piece["input_ids"].shape[1] for piece in model._prompt_pieces(batch))


def cache_length(needed: int, shortest: int = _SHORTEST_CACHE) -> int:
    return max(1 << (needed - 1).bit_length(), shortest)


def _checked(batch: Mapping[str, Any]) -> Batch:
    check, needs = Checks("generate"), "to come from model.prepare"
    check.require(hasattr(batch, "items"), "batch", f"holds a {type(batch).__name__}", needs)
    batch = {name: np.asarray(array) for name, array in batch.items() if name != "labels"}
    check.require("input_ids" in batch, "batch", "has no input_ids", needs)
    check.require("segment_ids" not in batch, "batch", "is packed", "one prompt in each row")
    check.shape("input_ids", batch["input_ids"], "B T")
    check.shape("attention_mask", batch.get("attention_mask"), "B T")
    check.require(_real(batch).any(1).all(), "batch", "has an empty prompt", "a token in every row")
    return batch


def _real(batch: Batch) -> Bool[np.ndarray, "B T"]:
    return batch.get("attention_mask", np.ones_like(batch["input_ids"])) != 0


def _real_ids(batch: Batch) -> list[Int[np.ndarray, " T"]]:
    return [ids[real] for ids, real in zip(batch["input_ids"], _real(batch), strict=True)]


def _single_rows(model: LanguageModel, batch: Batch) -> Iterator[Batch]:
    """Each row as a batch, with its own images and without its padding."""
    per_token = {"input_ids", "attention_mask", *model._per_token}
    count = len(batch["input_ids"])
    split = batch if count == 1 else model._split_batch(batch, lambda _: count)
    for row, real in enumerate(_real(batch)):
        single = split if count == 1 else {name: x[row : row + 1] for name, x in split.items()}
        yield {name: x[:, real] if name in per_token else x for name, x in single.items()}
