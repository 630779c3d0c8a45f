"""Lets each of several hosts build only the rows of a batch that its own devices take."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

Row = TypeVar("Row")


class OwnRows(dict[str, Any]):
    """A batch that holds only this host's rows."""


class Share(NamedTuple):
    """A batch is cut into equal parts, one for each device. This host has some of them."""

    parts: int
    own: tuple[int, ...]

    def cut(self, rows: Sequence[Row]) -> list[Sequence[Row]]:
        size = len(rows) // self.parts
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def of(self, rows: Sequence[Row]) -> list[Row]:
        parts = self.cut(rows)
        return [row for part in self.own for row in parts[part]]


class Shareable:
    """Batches that are `OwnRows` once they have a share."""

    _batch_size: int
    _share: Share | None = None

    def _with_share(self, share: Share) -> Self:
        shared = copy.copy(self)
        shared._share = None if self._batch_size % share.parts else share
        return shared
