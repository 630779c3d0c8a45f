"""Applies a `rename` to the layouts of a module's weights, and picks those that a file has."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from brojax.checkpoint._pieces import Weight, region, shape_of
from brojax.checkpoint._rename import Rename, Renamer, StoredAs
from brojax.checkpoint._variables import Found
from brojax.nn._layout import Layout, Piece


def laid_out(
    found: Sequence[Found], rename: Rename | None, names: Collection[str] = (), *, check: bool
) -> list[Weight]:
    """A `Weight` for each place where a variable is stored.

    Args:
        names: those in the file, if there is one, with their headers or shapes if it is a mapping.
            They choose among a layer's layouts and among the names of a shared variable.
        check: refuse a key of `rename` that applies to nothing.
    """
    renamer = Renamer(rename, {p.name for x in found for each in x.layouts for p in each})
    weights: dict[Any, Weight] = {}
    for path, variable, layouts in found:
        options = [_renamed(layout, variable.shape, renamer) for layout in layouts]
        for pieces in max(options, key=lambda places: _fit(places, variable.shape, names)):
            key = id(variable), *((piece.name, piece.order) for piece in pieces)
            weights.setdefault(key, Weight(variable, pieces, path=path))
    if check:
        renamer.require_all_used()
    joined = _joined(list(weights.values()))
    return list(_as_stored(joined, names)) if names else joined


def _renamed(layout: Layout, shape: Sequence[int], renamer: Renamer) -> list[Layout]:
    """The pieces as the file has them, and then those of each copy."""
    pieces: list[Piece] = []
    copies: list[Layout] = []
    left_out = False
    for piece in layout:
        targets = renamer(piece.name)
        left_out |= not targets and piece.role == "value"
        for part, target in _cut(piece, shape, targets):
            pieces.append(moved := _moved(part, shape, target))
            others = [target.copies] if isinstance(target.copies, str) else target.copies
            if others and (len(layout) > 1 or len(targets) > 1 or moved.order):
                raise ValueError(f"rename gives copies to {piece.name}, which is stored in parts")
            copies += [(moved._replace(name=name),) for name in others]
    if left_out and any(piece.role == "value" for piece in pieces):
        raise ValueError(f"rename leaves out only a part of the weight that has {pieces[0].name}")
    return [] if left_out or not pieces else [tuple(pieces), *copies]


def _cut(
    piece: Piece, shape: Sequence[int], targets: list[StoredAs]
) -> Iterable[tuple[Piece, StoredAs]]:
    """Share a piece out among the tensors that `rename` names."""
    if (count := len(targets)) < 2:
        return [(piece, target) for target in targets]
    if piece.order and piece.order[0] < count:  # Its layer had joined it to others.
        return [(piece._replace(order=()), targets[piece.order[0]])]
    sizes, axis = shape_of(piece, shape), targets[0].axis
    can_cut = -len(sizes) <= axis < len(sizes) and not piece.order
    if can_cut and (piece.shape is None or axis == 0):
        along = (piece.axes or range(len(shape)))[axis]
        held = region(shape, piece.part)
        size, rest = divmod(len(held[along]), count)
        if not rest and along not in piece.flip and sizes[axis] % count == 0:
            stored = piece.shape and (sizes[0] // count, *sizes[1:])
            spans = (held[along][i * size : (i + 1) * size] for i in range(count))
            parts = ((*held[:along], span, *held[along + 1 :]) for span in spans)
            cuts = (tuple(slice(span.start, span.stop) for span in part) for part in parts)
            return zip((piece._replace(part=x, shape=stored) for x in cuts), targets, strict=True)
    raise ValueError(
        f"rename cuts {piece.name}, of shape {list(sizes)}, into {count} equal parts along axis "
        f"{axis}, which cannot be done"
    )


def _moved(piece: Piece, shape: Sequence[int], target: StoredAs) -> Piece:
    name, sizes = piece.name, shape_of(piece, shape)
    piece = piece._replace(name=str(target.name))
    if piece.role == "counter":
        return piece
    if target.shape is not None:
        known = math.prod(size for size in target.shape if size != -1) or 1
        new = tuple(math.prod(sizes) // known if size == -1 else size for size in target.shape)
        if math.prod(new) != math.prod(sizes) or piece.order:
            raise ValueError(f"rename cannot reshape {name} from {list(sizes)} to {list(new)}")
        piece, sizes = piece._replace(shape=new), new
    if target.part is not None:
        if not -len(sizes) <= target.axis < len(sizes) or (piece.order and target.axis):
            raise ValueError(f"rename cannot join {name} to others along axis {target.axis}")
        piece = piece._replace(order=(target.part, *piece.order), axis=target.axis % len(sizes))
    return piece._replace(transposed=True) if target.transpose and len(sizes) > 1 else piece


def _fit(places: list[Layout], shape: Sequence[int], names: Collection[str]) -> tuple[int, int]:
    """How many of a layout's names the file has, and how many with the right shape."""
    present = [piece for pieces in places for piece in pieces if piece.name in names]
    if not isinstance(names, Mapping):
        return len(present), 0
    stored = (getattr(names[piece.name], "shape", names[piece.name]) for piece in present)
    return len(present), sum(x == shape_of(p, shape) for x, p in zip(stored, present, strict=True))


def _joined(weights: list[Weight]) -> list[Weight]:
    """Tell each piece where it lies in a tensor that it shares, and refuse a clash of names."""
    sharers = collections.defaultdict[str, list[tuple[Piece, Weight]]](list)
    for weight in weights:
        for piece in weight.pieces:
            sharers[piece.name].append((piece, weight))
    spans = {}
    for name, group in sharers.items():
        if len(group) == 1 and not group[0][0].order:
            continue
        group.sort(key=lambda pair: pair[0].order)
        orders, paths = [p.order for p, _ in group], " and ".join(w.path for _, w in group[:3])
        if not all(orders) or len(set(orders)) < len(orders):
            raise ValueError(
                f"{paths} would be stored under one name, {name}; if that tensor joins them, give "
                "each its own StoredAs(part=...)"
            )
        if (numbers := sorted({order[0] for order in orders})) != list(range(len(numbers))):
            raise ValueError(f"{name} has the parts {numbers}; they need to count up from 0")
        shapes = [list(shape_of(piece, weight.variable.shape)) for piece, weight in group]
        sizes = [shape.pop(piece.axis) for shape, (piece, _) in zip(shapes, group, strict=True)]
        forms = {(p.axis, p.transposed, *x) for x, (p, _) in zip(shapes, group, strict=True)}
        if len(forms) > 1:
            raise ValueError(
                f"{paths} cannot be joined as {name}: they differ in axis, in transpose or in the "
                "size of another axis"
            )
        for order, start in zip(orders, itertools.accumulate(sizes, initial=0), strict=False):
            spans[name, order] = start, sum(sizes)

    def placed(piece: Piece) -> Piece:
        return piece._replace(span=spans[piece.name, piece.order]) if piece.order else piece

    return [weight._replace(pieces=tuple(map(placed, weight.pieces))) for weight in weights]


def _as_stored(weights: list[Weight], names: Collection[str]) -> Iterator[Weight]:
    """A file needs no counter, and only one of a variable's names."""
    is_stored = [any(piece.name in names for piece in weight.pieces) for weight in weights]
    served = {id(weight.variable) for weight in itertools.compress(weights, is_stored)}
    for weight, stored in zip(weights, is_stored, strict=True):
        if stored or id(weight.variable) not in served:
            served.add(id(weight.variable))
            yield weight._replace(pieces=tuple(p for p in weight.pieces if p.role != "counter"))
