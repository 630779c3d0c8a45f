"""Cuts a weight into the tensors that stand for it on disk, and puts it together from them."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from brojax.checkpoint._tensors import Stored, converted, may_overflow
from brojax.nn._layout import Layout, Piece

Region = tuple[range, ...]  # The indices along each axis of a weight.


class Weight(NamedTuple):
    """A variable, and its pieces under their full names on disk."""

    variable: Any
    pieces: Layout
    copies: tuple[str, ...] = ()  # Other names under which a weight of one piece is stored too.
    path: str = ""

    def tensors(self, value: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Of a weight that shares no tensor with another."""
        return tensors([self], iter([value]))

    def assemble(self, stored: Mapping[str, Stored], dtype: Any, wanted: Region) -> np.ndarray:
        """Read a region of the weight, and no more of the files than that takes."""
        value = np.empty([len(span) for span in wanted], dtype)
        for piece in self.pieces:
            held = region(self.variable.shape, piece.part)
            common = tuple(map(_overlap, held, wanted))
            if piece.role == "counter" or not all(common):
                continue
            axes = piece.axes or range(len(held))
            index = _index([common[axis] for axis in axes], [held[axis] for axis in axes])
            whole = region(shape_of(piece, self.variable.shape))
            if piece.shape is None and not piece.flip:
                part = _read(stored[piece.name], piece, region(list(map(len, whole)), index), whole)
            else:
                part = _read(stored[piece.name], piece, whole, whole)
                part = part.reshape([len(held[axis]) for axis in axes])
                part = _flipped(part, [axes.index(axis) for axis in piece.flip])[index]
            if may_overflow(part.dtype, value.dtype):
                part = converted(piece.name, part, dtype)
            place = _view(value, Piece("", piece.axes, _index(common, wanted)))
            place[...] = place + part if piece.role == "addend" else part
        return value


def tensors(
    weights: Sequence[Weight], values: Iterator[np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """What a file holds of these weights. A value is asked for only when its turn comes."""
    for name, piece, parts in _gathered(weights, values):
        tensor = np.concatenate(parts, piece.axis) if len(parts) > 1 else parts[0]
        yield name, tensor.mT if piece.transposed else tensor


def outline(weights: Sequence[Weight]) -> dict[str, np.ndarray]:
    """Arrays that take no memory, with the names, order, shapes and dtypes of `tensors`."""
    found = {}
    blanks = (_blank(weight.variable.shape, weight.variable.dtype) for weight in weights)
    for name, piece, parts in _gathered(weights, blanks):
        shape = list(parts[0].shape)
        if piece.span:
            shape[piece.axis] = piece.span[1]
        blank = _blank(shape, np.result_type(*parts))
        found[name] = blank.mT if piece.transposed else blank
    return found


def shape_of(piece: Piece, shape: Sequence[int]) -> tuple[int, ...]:
    """Of a weight's piece, before it is joined to others or transposed."""
    if piece.role == "counter":
        return ()
    if piece.shape is not None:
        return piece.shape
    sizes = [len(span) for span in region(shape, piece.part)]
    return tuple(sizes[axis] for axis in piece.axes or range(len(sizes)))


def region(shape: Sequence[int], index: Sequence[slice] = ()) -> Region:
    """What `index` picks from an array of this shape."""
    return tuple(
        range(size)[index[i] if i < len(index) else slice(None)] for i, size in enumerate(shape)
    )


def _gathered(
    weights: Sequence[Weight], values: Iterable[np.ndarray]
) -> Iterator[tuple[str, Piece, list[np.ndarray]]]:
    """Yield each tensor's parts in order, as soon as the last has come."""
    counts = collections.Counter(piece.name for weight in weights for piece in weight.pieces)
    waiting = collections.defaultdict[str, dict[tuple[int, ...], np.ndarray]](dict)
    for weight, value in zip(weights, values, strict=False):
        for piece in weight.pieces:
            if piece.role == "value":
                part = _view(value, piece)
                part = part if piece.shape is None else part.reshape(piece.shape)
            else:
                dtype = np.int64 if piece.role == "counter" else value.dtype
                part = _blank(shape_of(piece, value.shape), dtype)
            waiting[piece.name][piece.order] = part
            if len(waiting[piece.name]) == counts[piece.name] or not piece.span:
                parts = [part for _, part in sorted(waiting.pop(piece.name).items())]
                yield from ((name, piece, parts) for name in (piece.name, *weight.copies))


def _read(tensor: Stored, piece: Piece, wanted: Region, whole: Region) -> np.ndarray:
    index = list(_index(wanted, whole))
    if piece.span:
        along = wanted[piece.axis]
        index[piece.axis] = slice(piece.span[0] + along.start, piece.span[0] + along.stop)
    if piece.transposed:
        index[-2:] = index[-1], index[-2]
    part = tensor.read(tuple(index) if piece.span or wanted != whole else None)
    return part.mT if piece.transposed else part


def _view(value: np.ndarray, piece: Piece) -> np.ndarray:
    index: Any = piece.part or ...
    part = _flipped(value[index], piece.flip)
    return part if piece.axes is None else part.transpose(piece.axes)


def _flipped(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.flip(array, tuple(axes)) if axes else array


def _blank(shape: Sequence[int], dtype: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _index(inner: Sequence[range], outer: Sequence[range]) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
