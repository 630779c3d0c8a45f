"""Tells what became of the rows: counts, and a few of them as the model will see them."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from brojax._terminal import printable
from brojax.data._document import Document
from brojax.data._processor import TextProcessor
from brojax.data._rows import Row

_FIRST_SHOWN, _DOCUMENTS_SHOWN, _LONGEST_SHOWN, _FIELDS_NAMED = 3, 3, 1600, 20


class Tally:
    """Counts the rows that have each note, and keeps the first that shows something new."""

    def __init__(self, has_pairs: bool) -> None:
        self.rows, self._has_pairs = 0, has_pairs
        self._counts: collections.Counter[str] = collections.Counter()
        self._first: dict[str, str] = {}
        self._ignored: collections.Counter[str] = collections.Counter()
        self._shown: list[tuple[str, list[str], Sequence[Document]]] = []
        self._kinds: set[str] = set()

    def add(self, place: str, row: Row, documents: Sequence[Document]) -> None:
        self.rows += 1
        notes = list(dict.fromkeys(row.notes))
        self._counts.update(notes)
        self._ignored.update(dict.fromkeys(row.ignored, 1))
        for note in notes:
            self._first.setdefault(note, place)
        kinds = {*notes, *(key for message in row.messages for key in message if key != "role")}
        kinds &= {*notes, "content", "tool_calls", "reasoning_content", "weight"}
        if documents and (len(self._shown) < _FIRST_SHOWN or kinds - self._kinds):
            self._shown.append((place, notes, documents))
            self._kinds |= kinds

    def notes(self) -> list[str]:
        lines = [
            f"{counted(count, 'row')} {note} (first: {self._first[note]})"
            for note, count in self._counts.items()
        ]
        if self._ignored:
            most = self._ignored.most_common(_FIELDS_NAMED)
            names = [f"{name} ({counted(count, 'row')})" for name, count in most]
            if more := len(self._ignored) - len(most):
                names.append(f"and {more:,} more")
            lines.append(f"ignored fields: {', '.join(names)}")
        return [printable(line) for line in lines]

    def preview(self, processor: TextProcessor) -> str:
        blocks = ["Rows as the model will see them. It learns what is between ⟦ and ⟧."]
        for place, notes, documents in self._shown:
            for number, document in enumerate(documents[:_DOCUMENTS_SHOWN], 1):
                which = f", document {number} of {len(documents)}" * (len(documents) > 1)
                if self._has_pairs:
                    which = ", chosen" if number == 1 else ", rejected"
                about = "; ".join([counted(len(document.ids), "token"), *notes * (number == 1)])
                text = "".join(_runs(document, processor))
                blocks.append(f"--- {place}{which} ({about})\n{text}")
        return printable("\n\n".join(blocks))


def _runs(document: Document, processor: TextProcessor) -> Iterator[str]:
    tokenizer, is_mark = processor.tokenizer, processor._is_placeholder(document.ids)
    kinds = zip(is_mark.tolist(), document.is_target.tolist(), strict=True)
    runs = itertools.groupby(zip(document.ids.tolist(), kinds, strict=True), lambda token: token[1])
    for (is_image, is_target), run in runs:
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids[:1] if is_image else ids, clean_up_tokenization_spaces=False)
        if is_image:
            text += f"×{len(ids)}"
        elif (hidden := len(text) - _LONGEST_SHOWN) > 0:
            half = _LONGEST_SHOWN // 2
            text = f"{text[:half]} … ({counted(hidden, 'character')}) … {text[-half:]}"
        yield f"⟦{text}⟧" if is_target else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
