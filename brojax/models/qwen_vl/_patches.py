"""Packs the patches of all images and videos into one sequence, on the host.

Sizes and counts end up as values. Every shape follows from one number, the bucket.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from brojax.models.qwen_vl._vision_config import VisionConfig

_FEWEST_CELLS = 64


class Patches(NamedTuple):
    """The tower's input. Each window's patches are together, and padding comes last.

    On a mesh, a leading axis gives each device a sequence of its own.
    """

    pixels: Float[Any, "*parts patches values"]
    coordinates: Int[Any, "*parts patches 2"]  # Row and column.
    grid_sizes: Int[Any, "*parts patches 2"]  # Rows and columns of the patch's image.
    # Where each ends. There is room for one in every cell, and the spare ones are empty.
    frame_ends: Int[Any, "*parts cells"]
    window_ends: Int[Any, "*parts cells"]


def bucket(count: int, *, doubling_up_to: int, least: int) -> int:
    """The next power of two, or for larger counts, whose padding costs more, 1.5 times one."""
    power = max(1 << (count - 1).bit_length(), least)
    return power * 3 // 4 if power > doubling_up_to and count <= power * 3 // 4 else power


def room_for(cells: int) -> int:
    return bucket(cells, doubling_up_to=256, least=_FEWEST_CELLS)


def pack_patches(
    pixels: Sequence[Float[np.ndarray, "_ values"]],
    grids: Int[np.ndarray, "items 3"],
    config: VisionConfig,
) -> tuple[Patches, Int[np.ndarray, " cells"]]:
    """Return the tower's input, and for each cell as given, its row in the tower's output.

    `grids` has the frames, rows and columns, in patches, of each image or video in `pixels`.
    """
    merge, unit = config.merge_size, config.patches_per_cell
    sizes = np.repeat(grids[:, 1:], grids[:, 0], axis=0)  # Attention never leaves a frame.
    cells_per_frame = sizes.prod(axis=1) // unit
    frame = np.repeat(np.arange(len(sizes)), cells_per_frame)
    count, sizes = len(frame), sizes[frame]
    within_frame = np.arange(count) - (cells_per_frame.cumsum() - cells_per_frame)[frame]
    cell = np.stack(np.divmod(within_frame, sizes[:, 1] // merge), axis=1)

    keys = np.column_stack([frame, cell // (config.window or count or 1)])
    _, window, cells_per_window = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    place = np.argsort(np.argsort(window.ravel(), kind="stable"))
    room = room_for(count)

    def arranged(parts: Sequence[np.ndarray], dtype: type) -> np.ndarray:
        packed: np.ndarray = np.zeros((room, *parts[0].shape[1:]), dtype)
        start = 0
        for part in parts:
            packed[place[start : start + len(part)]] = part
            start += len(part)
        return packed.reshape(room * unit, -1)

    within_cell = np.indices((merge, merge)).reshape(2, unit).T
    patches = Patches(
        pixels=arranged([part.reshape(-1, unit, part.shape[1]) for part in pixels], np.float32),
        coordinates=arranged([merge * cell[:, None] + within_cell], np.int32),
        grid_sizes=arranged([np.repeat(sizes[:, None], unit, axis=1)], np.int32),
        frame_ends=_padded_ends(cells_per_frame.cumsum() * unit, room),
        window_ends=_padded_ends(cells_per_window.cumsum() * unit, room),
    )
    return patches, place


def take_cells(patches: Patches, cells: Int[np.ndarray, " taken"], room: int) -> Patches:
    """The sequence of only these cells, which are in order and make up whole frames."""
    unit = len(patches.pixels) // len(patches.frame_ends)
    rows = (unit * cells[:, None] + np.arange(unit)).ravel()
    padding = ((0, room * unit - len(rows)), (0, 0))

    def ends(old: np.ndarray) -> np.ndarray:
        return _padded_ends(np.setdiff1d(np.searchsorted(rows, old), 0), room)

    by_patch = (np.pad(x[rows], padding) for x in patches[:3])
    return Patches(*by_patch, *map(ends, patches[3:]))


def _padded_ends(ends: np.ndarray, room: int) -> Int[np.ndarray, " room"]:
    return np.pad(ends, (0, room - len(ends)), constant_values=ends.max(initial=0)).astype(np.int32)
