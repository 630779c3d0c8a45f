"""Tokenises rows into documents: token ids, which of them are targets, and their images."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jaxtyping import Bool, Int

from brojax.data._files import Located
from brojax.data._images import read_image
from brojax.data._processor import TEXT_ONLY, TextProcessor
from brojax.data._replies import Span, render_with_replies
from brojax.data._rows import Chat, Plain, parse_row

_ROWS_AT_ONCE = 64  # The tokenizer spreads them over the cores.


class Document(NamedTuple):
    ids: Int[np.ndarray, " T"]
    is_target: Bool[np.ndarray, " T"]
    images: tuple[Any, ...] = ()

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.ids.tobytes() + self.is_target.tobytes())
        for image in self.images:
            # Not the whole path, since a folder may be moved.
            if isinstance(image, Path):
                digest.update(f"{image.name}{image.stat().st_size}".encode(errors="replace"))
            else:
                digest.update(image.tobytes())
        return digest.digest()


@dataclasses.dataclass
class Tally:
    """The rows that were read, and the places of those that did not fit or teach nothing."""

    seq_len: int
    rows: int = 0
    split: list[str] = dataclasses.field(default_factory=list)
    cut: list[str] = dataclasses.field(default_factory=list)
    beyond: list[str] = dataclasses.field(default_factory=list)
    empty: list[str] = dataclasses.field(default_factory=list)

    def notes(self) -> list[str]:
        kinds = {
            f"split into pieces of {self.seq_len} tokens": self.split,
            f"cut to {self.seq_len} tokens": self.cut,
            f"left out, having no reply within {self.seq_len} tokens": self.beyond,
            "left out, having no text or reply to learn": self.empty,
        }
        return [
            f"{counted(len(places), 'row')} {what} (first: {places[0]})"
            for what, places in kinds.items()
            if places
        ]


class _Rendered(NamedTuple):
    place: str
    row: Plain | Chat
    text: str
    spans: list[Span]


class Encoder:
    """Makes documents of at most `seq_len` tokens, each of which ends in a target."""

    def __init__(self, processor: TextProcessor, seq_len: int, vocab_size: int, chat: bool) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.seq_len, self.vocab_size = seq_len, vocab_size
        self.templated = chat and bool(self.tokenizer.chat_template)
        self.added_ids = set(self.tokenizer.added_tokens_decoder)
        self.tally = Tally(seq_len)
        self.readable: set[Path] = set()

    def documents(self, rows: Iterable[Located]) -> Iterator[Document]:
        rendered = map(self._render, rows)
        while group := list(itertools.islice(rendered, _ROWS_AT_ONCE)):
            for is_plain, run in itertools.groupby(group, lambda r: isinstance(r.row, Plain)):
                alike = list(run)
                # A chat template writes the special tokens itself.
                texts = [item.text for item in alike]
                tokens = self.tokenizer(texts, add_special_tokens=is_plain, verbose=False)
                for item, encoding in zip(alike, tokens.encodings, strict=True):
                    self.tally.rows += 1
                    with _naming(item.place):
                        yield from self._fit(item, self._encode(item, encoding))

    def _render(self, located: Located) -> _Rendered:
        with _naming(located.place):
            row = parse_row(located.row, located.folder, templated=self.templated)
            if isinstance(row, Plain):
                text = (row.prompt or "") + row.text
                spans = [(len(text) - len(row.text), len(text))] if text.strip() else []
            else:
                if row.images and self.processor._image_token_id is None:
                    raise ValueError(TEXT_ONLY)
                text, spans = render_with_replies(
                    row.messages, lambda messages: self._apply_template(messages, row.variables)
                )
            text.encode()  # JSON can spell half of a surrogate pair, which is no character.
            return _Rendered(located.place, row, text, spans)

    def _apply_template(self, messages: list[Any], variables: dict[str, Any]) -> str:
        try:
            return self.processor._render(messages, False, variables)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses this row: {error}") from None

    def _encode(self, item: _Rendered, encoding: Any) -> Document:
        ids, eos_id = encoding.ids, self.tokenizer.eos_token_id
        if (highest := max(ids, default=0)) >= self.vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise ValueError(f"the token {token!r} is beyond the model's vocabulary")
        # Tokens that the tokenizer adds have the offsets (0, 0).
        starts, ends = np.maximum.accumulate(np.reshape(encoding.offsets, (-1, 2))).T
        if isinstance(item.row, Plain) and eos_id is not None and ids[-1:] != [eos_id]:
            ids.append(eos_id)

        is_target = np.zeros(len(ids), bool)
        for start, end in item.spans:
            stop = len(ids)
            if isinstance(item.row, Chat):
                stop = self._end_of_turn(ids, int(np.searchsorted(starts, end)))
            is_target[np.searchsorted(ends, start, "right") : stop] = True
        is_target[:1] = False  # Nothing predicts it.
        images = item.row.images if isinstance(item.row, Chat) and item.spans else []
        return self._with_images(np.array(ids, np.int32), is_target, images)

    def _end_of_turn(self, ids: list[int], after_reply: int) -> int:
        """A turn runs on through any white space to the special token that closes it."""
        for index in range(after_reply, len(ids)):
            if ids[index] in self.added_ids:
                return index + 1
            if self.tokenizer.decode([ids[index]]).strip():
                return index
        return len(ids)

    def _with_images(self, ids: np.ndarray, is_target: np.ndarray, images: list[Any]) -> Document:
        if (ids == self.processor._video_token_id).any():
            raise ValueError("the row's text has a video placeholder, and a row holds no video")
        places = np.flatnonzero(ids == self.processor._image_token_id)
        if len(places) != len(images):
            raise ValueError(
                f"the row has {counted(len(images), 'image')}, and its text "
                f"{counted(len(places), 'image placeholder')}"
            )
        if not images:
            return Document(ids, is_target)
        repeats = np.ones(len(ids), int)
        repeats[places] = self.processor._image_lengths(images)
        # Only those that precede a target within seq_len outlast `_fit`.
        reach = repeats.cumsum()
        last = np.flatnonzero(is_target & (reach <= self.seq_len)).max(initial=0)
        kept = tuple(images[: np.searchsorted(places, last)])
        self._require_readable(kept)
        return Document(ids.repeat(repeats), is_target.repeat(repeats), kept)

    def _require_readable(self, images: Iterable[Any]) -> None:
        """A file that was cut short has a sound header, and would end the run at its batch."""
        for image in images:
            if not isinstance(image, Path):
                read_image(image)
            elif image not in self.readable:
                read_image(image)
                self.readable.add(image)

    def _fit(self, item: _Rendered, document: Document) -> Iterator[Document]:
        ids, is_target, images = document
        targets = np.flatnonzero(is_target)
        if not len(targets):
            self.tally.empty.append(item.place)
        elif isinstance(item.row, Plain) and item.row.prompt is None:
            if len(ids) > self.seq_len:
                self.tally.split.append(item.place)
            # Pieces overlap by a token, since the first of each is not predicted.
            for start in range(0, len(ids) - 1, self.seq_len - 1):
                piece = ids[start : start + self.seq_len]
                yield Document(piece, np.arange(len(piece)) > 0)
        elif targets[0] >= self.seq_len:
            self.tally.beyond.append(item.place)
        else:
            if targets[-1] >= self.seq_len:
                self.tally.cut.append(item.place)
            # What follows the last target affects no loss. So no cut falls inside an image.
            end = targets[targets < self.seq_len][-1] + 1
            yield Document(ids[:end].copy(), is_target[:end].copy(), images)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{place}: {error}") from None
