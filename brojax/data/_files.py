"""Reads rows from text, JSON and JSON Lines files, each with the place where it was found."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from brojax._disk import local_path
from brojax.checkpoint._folder import Source
from brojax.data._fields import Spelled, as_lists

JSON_SUFFIXES, TEXT_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".txt", ".text", ".md", ".rst", "")
# A tokenizer needs a hundred times the memory of the text that it is given at once.
_LONGEST_TEXT = 1_000_000
_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.


class Located(NamedTuple):
    row: Any
    place: str
    folder: Path  # Where its relative paths start.
    in_table: bool = False
    beside: tuple[str, ...] = ()  # The other fields of an object that holds the rows.


def read_rows(source: Source | Iterable[Any], *, by_line: bool = False) -> Iterator[Located]:
    """`source` is a file, or holds files or rows. `by_line` makes a row of each line of a text."""
    if isinstance(source, Mapping):
        raise TypeError(
            f"the data is a dict of {', '.join(map(str, source))}; it needs to be a file or a "
            "sequence of rows, such as one split of a dataset"
        )
    in_table = not isinstance(source, list | tuple)
    # A table of pandas or pyarrow iterates over its columns.
    if hasattr(source, "to_pylist"):
        source = source.to_pylist()
    elif hasattr(source, "itertuples") and hasattr(source, "to_dict"):
        source = (_with_integers(as_lists(row)) for row in source.to_dict("records"))
    for index, item in enumerate([source] if isinstance(source, str | os.PathLike) else source):
        if isinstance(item, str | os.PathLike):
            yield from _read_file(local_path(item), by_line)
        else:
            yield Located(item, f"row {index}", Path.cwd(), in_table)


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in an error which row it is about."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}: the row is nested too deeply") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"{place}: {error}") from None


def _with_integers(value: Any) -> Any:
    """pandas makes floats of the integers in a column with a gap."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_file(file: Path, by_line: bool) -> Iterator[Located]:
    suffix = file.suffix.lower()
    if not file.exists():
        raise FileNotFoundError(f"there is no file {file}")
    if file.is_dir() or suffix not in JSON_SUFFIXES + TEXT_SUFFIXES:
        raise ValueError(f"{file} is not a text (.txt), JSON (.json) or JSON Lines (.jsonl) file")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: this is not UTF-8; save the file as that") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file}, line {line}: this is not UTF-8 text, as it holds a zero byte")
    if suffix in TEXT_SUFFIXES and re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        raise ValueError(f"{file} holds JSON; name it .jsonl or .json to have its rows read")

    line, counted, folder = 1, 0, file.absolute().parent
    of_text = _lines if by_line else _text_rows
    for start, row in _json_rows(text, file) if suffix in JSON_SUFFIXES else of_text(text):
        line, counted = line + text.count("\n", counted, start), start
        yield Located(row, f"{file}, line {line}", folder)


def _lines(text: str) -> Iterator[tuple[int, Any]]:
    return ((line.start(), line[0].rstrip()) for line in re.finditer(r"[^\s\ufeff].*", text))


def _text_rows(text: str) -> Iterator[tuple[int, Any]]:
    """The file is one document, but for a break at a line's end after each million characters."""
    start, text = text.rfind("\n", 0, _after_gap(text, 0)) + 1, text.rstrip()
    while start < len(text):
        end = text.find("\n", start + _LONGEST_TEXT) + 1 or len(text)
        yield start, {"text": text[start:end]}
        start = end


def _json_rows(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values that follow each other, as those of JSON Lines do."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Spelled)

    def refusal(index: int, reason: object) -> ValueError:
        line = text.count("\n", 0, index) + 1
        return ValueError(f"{file}, line {line}: {reason}")

    index = _after_gap(text, 0)
    if in_array := text.startswith("[", index):
        index = _after_gap(text, index + 1)
    while index < len(text) and not (in_array and text[index] == "]"):
        try:
            row, end = decoder.raw_decode(text, index)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise refusal(index, f"this row is not valid JSON ({error.msg}: {where})") from None
        except RecursionError:
            raise refusal(
                index, "this row is nested too deeply, past the recursion limit"
            ) from None
        except ValueError as error:
            raise refusal(index, error) from None
        yield index, row
        index = _after_gap(text, end)
        if text.startswith(",", index):
            index = _after_gap(text, index + 1)
    if in_array and index == len(text):
        raise refusal(len(text.rstrip()), "the file ends before its array does")
    if in_array and (rest := _after_gap(text, index + 1)) < len(text):
        raise refusal(rest, "the file goes on after its array; each row needs to be an object")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        content[key] = value
    return content


def _after_gap(text: str, index: int) -> int:
    return _GAP.match(text, index).end()  # type: ignore[union-attr]
