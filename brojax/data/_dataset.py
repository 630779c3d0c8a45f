"""Packs documents into rows, and serves batches of them in a fixed order."""

import bisect
import dataclasses
import datetime
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from brojax.checkpoint._folder import Source
from brojax.data._document import Document
from brojax.data._encoder import Encoder
from brojax.data._files import Located, naming, read_rows
from brojax.data._preferences import is_pair
from brojax.data._processor import TextProcessor
from brojax.data._rows import unwrapped
from brojax.data._share import OwnRows, Shareable
from brojax.data._stops import stop_ids
from brojax.data._summary import Tally, counted
from brojax.data._template import Template
from brojax.models._language_model import LanguageModel
from brojax.models._pretrained import Pretrained, origin_of
from brojax.ops._checks import Checks
from brojax.ops._losses import IGNORED

Batch = dict[str, np.ndarray]

# A batch may repeat rows. Past both of these its size is a slip, which would take minutes to build.
_ANY_BATCH, _MOST_REPEATS = 1024, 16


def load_dataset(
    source: Source | Iterable[Any],
    processor: TextProcessor,
    model: Any,
    *,
    seq_len: int,
    batch_size: int,
    seed: int = 0,
    eval_fraction: float = 0.0,
    chat: bool = True,
    preferences: bool | None = None,
) -> "Dataset":
    """Read, check, tokenise and pack all rows, and return the batches that `train` takes.

    A row holds `text`, `messages`, ShareGPT `conversations`, `prompt` and `completion`, or Alpaca's
    `instruction`, `input` and `output`. A text is learnt whole; of the others, only the replies:
    what follows the prompt that `generate` would send, through the token on which it stops. A bad
    row raises `ValueError`, naming its file and line, and `summary` counts all that is left out.

    Rows with `chosen` and `rejected` make pairs: the chosen document, and directly after it in the
    same packed row the rejected one. A batch then also has `is_chosen`, [B, T].

    Args:
        source: a text, JSON or JSON Lines file, a list of files, or any sequence of rows, such as
            a Hugging Face dataset.
        model: the model that will read the batches. Its weights are not used. From now on
            `generate` and `save` use `processor` for it, unless it has one from earlier data.
        seq_len: the tokens in a packed row. A longer text is split, and a conversation is cut.
            For pairs it may be twice the model's context.
        eval_fraction: the share of the documents that goes to `held_out`, rounded down. Copies of
            a document stay on one side.
        chat: make a prompt and its completion two turns of a conversation, if the model has a chat
            template. Otherwise they are joined as they are.
        preferences: whether the rows are pairs, which by default they decide. With False, the
            chosen reply is learnt as an ordinary one.
    """
    config, check = model.config, Checks("load_dataset")
    # A module of the user's may stand for a language model that it holds, by that model's config.
    is_other = isinstance(model, Pretrained) and not isinstance(model, LanguageModel)
    if is_other or not isinstance(config, LanguageModel.Config):
        raise TypeError(f"load_dataset takes a language model, and got a {type(model).__name__}")
    rows, has_pairs = unwrapped(read_rows(source)), False
    for first in itertools.islice(rows, 1):
        with naming(first.place):
            has_pairs = bool(preferences) or is_pair(first, preferences)
        rows = itertools.chain([first], rows)
    context = config.context_length
    needs = f"to be from 2 to {'twice ' * has_pairs}the model's context of {context} tokens"
    check.require(2 <= seq_len <= context * (1 + has_pairs), "seq_len", f"is {seq_len}", needs)
    check.positive("batch_size", batch_size)
    check.require(0 <= seed < 2**32, "seed", f"is {seed}", "to be in [0, 2**32)")
    check.require(0 <= eval_fraction < 1, "eval_fraction", f"is {eval_fraction}", "to be in [0, 1)")

    origin = origin_of(model)
    stops = stop_ids(dict(origin.files), config, processor._stop_ids())
    encoder = functools.partial(
        Encoder,
        processor,
        stop_ids=stops,
        seq_len=seq_len,
        context=context,
        vocab_size=config.vocab_size,
        chat=chat,
        preferences=preferences,
        has_pairs=has_pairs,
    )
    build = functools.partial(_built, encoder, config, (batch_size, seq_len), seed, eval_fraction)
    template = Template(processor.tokenizer)
    data = _Days(build, rows).of(template) if template.clock else build(rows, template)
    most = max(_ANY_BATCH, _MOST_REPEATS * len(data._rows))
    needs = f"to be at most {most}, as the data fills {counted(len(data._rows), 'packed row')}"
    check.require(batch_size <= most, "batch_size", f"is {batch_size}", needs)
    if origin.processor is None:
        data._teaches(model)
    return data


def _built(
    encoder_for: Callable[[Template], Encoder],
    config: Any,
    shape: tuple[int, int],
    seed: int,
    eval_fraction: float,
    rows: Iterable[Located],
    template: Template,
) -> "Dataset":
    encoder = encoder_for(template)
    groups, has_pairs = list(encoder.groups(rows)), encoder.has_pairs
    digests = [[document.digest() for document in group] for group in groups]
    # Groups that end in the same document stay on one side, and so do pairs with the same prompt.
    kin = [g[0].prompt().digest() for g in groups] if has_pairs else [d[-1] for d in digests]
    distinct = list(dict.fromkeys(kin))
    chosen = _shuffled(len(distinct), seed, 0)[: int(eval_fraction * len(distinct))]
    withheld = {distinct[index] for index in chosen}

    def dataset(held_out: bool) -> Dataset:
        own = [i for i, key in enumerate(kin) if (key in withheld) == held_out]
        units = [groups[i] for i in own] if has_pairs else [[d] for i in own for d in groups[i]]
        packed = _pack([units[i] for i in _shuffled(len(units), seed, 1)], shape[1])
        content = b"pairs" * has_pairs + b"".join(digest for i in own for digest in digests[i])
        fingerprint = hashlib.sha256(f"{shape[1]} {shape[0]} {seed}".encode() + content).hexdigest()
        return Dataset(packed, encoder.processor, config, shape, seed, fingerprint, has_pairs)

    data = dataset(False)
    data.held_out = dataset(True) if withheld else None
    data._describe(encoder.tally)
    return data


class _Days:
    """Keeps the rows for a template that writes the date, to make the data of any day."""

    def __init__(self, build: Callable[..., "Dataset"], rows: Iterable[Located]) -> None:
        self._build, self._rows = build, list(rows)
        self._made: dict[str, Dataset] = {}

    def of(self, template: Template) -> "Dataset":
        if template.clock not in self._made:
            data = self._made[template.clock] = self._build(self._rows, template)
            for part in filter(None, (data, data.held_out)):
                part._date, part._days = template.now.isoformat(), self
                part._is_held_out = part is not data
        return self._made[template.clock]


class Dataset(Shareable):
    """Packed batches. Iterating gives one pass over them, and `len` the batches in it.

    Called with a number, it gives that batch of an endless stream, shuffled anew for each pass.
    That is how `train` reads it, so a run resumes without reading what came before.
    """

    held_out: "Dataset | None" = None
    summary: str = ""  # The counts of rows and tokens, and of rows that were cut or left out.
    _date: str | None = None  # The day and time that the chat template wrote, if it writes them.
    _days: _Days
    _is_held_out = False

    def __init__(
        self,
        rows: list[list[Document]],
        processor: TextProcessor,
        config: Any,
        shape: tuple[int, int],
        seed: int,
        fingerprint: str,
        has_pairs: bool,
    ) -> None:
        self._rows, self._processor, self._config = rows, processor, config
        self._batch_size, self._seq_len = shape
        self._seed, self._fingerprint, self._has_pairs = seed, fingerprint, has_pairs

    def __len__(self) -> int:
        return -(-len(self._rows) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        size = self._batch_size
        for start in range(0, len(self._rows), size):
            rows = self._rows[start : start + size]
            yield self._batch(rows + [[]] * (size - len(rows)))

    def __call__(self, index: int) -> Batch:
        size = self._batch_size
        return self._batch([self._row(n) for n in range(index * size, (index + 1) * size)])

    def _on(self, date: str | None) -> "Dataset":
        """The same data as it was at an earlier `_date`, for a run that began then."""
        if not (date and self._date):
            return self
        then = Template(self._processor.tokenizer, datetime.datetime.fromisoformat(date))
        data = self._days.of(then)
        return (self._is_held_out and data.held_out) or data

    def _teaches(self, model: Any) -> None:
        """Have `generate` and `save` use the processor that made these batches."""
        if isinstance(model, Pretrained):
            model._origin = dataclasses.replace(model._origin, processor=self._processor)

    def _preview(self) -> str:
        return self._tally.preview(self._processor)

    def _describe(self, tally: Tally) -> None:
        self._tally, notes = tally, tally.notes()
        if not self._rows:
            reason = "; ".join(notes) or "the data is empty"
            raise ValueError(f"there is nothing to learn from: {reason}")
        held_out = [f"held out: {self.held_out._size()}"] if self.held_out else []
        self.summary = "\n".join(
            [f"{counted(tally.rows, 'row')}: {self._size()}", *held_out, *notes]
        )

    def _row(self, position: int) -> list[Document]:
        passes, offset = divmod(position, len(self._rows))
        return self._rows[_shuffled(len(self._rows), self._seed, 2 + passes)[offset]]

    def _batch(self, rows: Sequence[Sequence[Document]]) -> Batch:
        if (share := self._share) is None:
            return self._prepared(rows)
        batch = self._prepared(share.of(rows))
        # Every host needs room for as many image tokens as the fullest device has.
        if most := max(map(self._image_tokens, share.cut(rows))):
            batch = self._config._split_media(batch, len(share.own), most)
        return OwnRows(batch)

    def _image_tokens(self, rows: Sequence[Sequence[Document]]) -> int:
        seeing = (document for row in rows for document in row if document.media)
        return sum(int(self._processor._is_placeholder(document.ids).sum()) for document in seeing)

    def _prepared(self, rows: Sequence[Sequence[Document]]) -> Batch:
        shape = (len(rows), self._seq_len)
        ids = np.zeros(shape, np.int32)
        labels, segments = np.full_like(ids, IGNORED), np.full_like(ids, -1)
        for index, row in enumerate(rows):
            end = 0
            for number, document in enumerate(row):
                place = index, slice(end, end := end + len(document.ids))
                ids[place], segments[place] = document.ids, number
                labels[place] = np.where(document.is_target, document.ids, IGNORED)
        media = [item for row in rows for document in row for item in document.media]
        batch = self._config._prepare(
            input_ids=ids,
            labels=labels,
            segment_ids=segments,
            attention_mask=segments >= 0,
            **(self._processor._media_arrays(media) if media else {}),
        )
        is_chosen = segments % 2 == 0  # Padding is -1.
        return batch | {"is_chosen": is_chosen} if self._has_pairs else batch

    def _size(self) -> str:
        documents = [document for row in self._rows for document in row]
        tokens = sum(len(document.ids) for document in documents)
        targets = sum(int(document.is_target.sum()) for document in documents)
        batches = f"{len(self):,} batch{'es' * (len(self) != 1)}"
        shape = f"{self._batch_size} x {self._seq_len}"
        pairs = f"{counted(len(documents) // 2, 'preference pair')} of " * self._has_pairs
        size = f"{pairs}{counted(tokens, 'token')} with {counted(targets, 'target')}"
        return f"{size}, in {batches} of {shape}"


def _pack(units: list[list[Document]], seq_len: int) -> list[list[Document]]:
    """Put each document, or each pair, in the fullest row that has room for it."""
    rows: list[list[Document]] = []
    rooms: list[int] = []  # Each amount of room that some row has, sorted.
    with_room: dict[int, list[list[Document]]] = {}
    for unit in units:
        length = sum(len(document.ids) for document in unit)
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row: list[Document] = []
            room = seq_len
            rows.append(row)
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        row += unit
        room -= length
        if not with_room.setdefault(room, []):
            bisect.insort(rooms, room)
        with_room[room].append(row)
    return rows


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, stream: int) -> np.ndarray:
    # NumPy keeps the draws of RandomState fixed between releases, so a run outlives an upgrade.
    return np.random.RandomState([seed, stream]).permutation(size)
