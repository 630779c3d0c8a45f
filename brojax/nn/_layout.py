"""How a layer's weights lie in a Hugging Face checkpoint.

A layer's `_on_disk` maps each attribute that is not stored as it is held, under its own name, to
the layouts in which it may be found. The first one is written for a model that was not loaded.
"""

from typing import Literal, NamedTuple


class Piece(NamedTuple):
    """One tensor on disk, equal to `weight[part].transpose(axes).reshape(shape)`."""

    name: str  # Relative to the layer.
    axes: tuple[int, ...] | None = None
    part: tuple[slice, ...] = ()
    shape: tuple[int, ...] | None = None
    flip: tuple[int, ...] = ()  # Axes of the weight that are reversed before all that.
    # Pieces that share a name are joined along `axis`, sorted by `order`.
    order: tuple[int, ...] = ()
    axis: int = 0
    transposed: bool = False  # Whether the last two axes are swapped after all that.
    # An addend is added to the weight, and a counter is not read. Both are written as zeros.
    role: Literal["value", "addend", "counter"] = "value"
    span: tuple[int, int] | None = None  # Once joined: its start along `axis`, and the whole size.


Layout = tuple[Piece, ...]
OnDisk = dict[str, tuple[Layout, ...]]


def stored_as(
    name: str, *, axes: tuple[int, ...] | None = None, shape: tuple[int, ...] | None = None
) -> tuple[Layout, ...]:
    """The usual case: one layout, of one tensor."""
    return ((Piece(name, axes, shape=shape),),)
