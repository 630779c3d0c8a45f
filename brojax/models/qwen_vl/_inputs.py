"""Checks a processor's arrays, matches placeholders to images, and numbers the tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from brojax.models.qwen_vl._patches import Patches, pack_patches, room_for, take_cells
from brojax.models.qwen_vl._vision_config import VisionConfig
from brojax.ops._checks import Checks

ARRAY_NAMES = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}


class Media(NamedTuple):
    """All images of a batch, or all of its videos, in reading order."""

    kind: str
    token_id: int
    pixels: Float[np.ndarray, "patches values"]
    grids: Int[np.ndarray, "items 3"]
    time_steps: Float[np.ndarray, " items"]  # How far the position moves from frame to frame.


def read_media(kind: str, token_id: int, arrays: dict[str, Any], config: VisionConfig) -> Media:
    check, (pixels_name, grids_name) = Checks("prepare"), ARRAY_NAMES[kind]
    width, merge = math.prod(config.patch_shape), config.merge_size
    for name, other in ((pixels_name, grids_name), (grids_name, pixels_name)):
        check.require(name in arrays or other not in arrays, other, "is given", f"{name} too")
    pixels = np.asarray(arrays.get(pixels_name, np.zeros((0, width))))
    grids = np.asarray(arrays.get(grids_name, np.zeros((0, 3), int)))
    check.floats(pixels_name, pixels, f"patches {width}")
    check.integers(grids_name, grids, "items 3")
    check.values(grids_name, grids, lambda size: size > 0, "sizes above 0")
    needs = f"rows and columns that are multiples of {merge}"
    check.values(grids_name, grids[:, 1:], lambda size: size % merge == 0, needs)
    patches = sum(map(math.prod, grids.tolist()))
    needs = f"the {patches} that {grids_name} describes"
    check.require(len(pixels) == patches, pixels_name, f"has {len(pixels)} patches", needs)

    time_steps = np.ones(len(grids), np.float32)
    if kind == "video" and config.tokens_per_second is not None:
        seconds = np.asarray(arrays.get("second_per_grid_ts", time_steps), np.float32)
        check.shape("second_per_grid_ts", seconds, "items")
        needs = "finite numbers that are not negative"
        check.values("second_per_grid_ts", seconds, lambda s: (s >= 0) & (s < np.inf), needs)
        time_steps = seconds * np.float32(config.tokens_per_second)
    return Media(kind, token_id, pixels, grids.astype(np.int64), time_steps)


def prepare_media(
    text: dict[str, np.ndarray], media: Sequence[Media], config: VisionConfig
) -> dict[str, np.ndarray]:
    """What `QwenVL._embed` takes beside the text."""
    shape = text["input_ids"].shape
    real = text.get("attention_mask", np.ones(shape)) != 0
    ids, documents = text["input_ids"][real], _documents(text)[real]

    # Text moves the position on by one. An image holds it, and moves it on past its own extent.
    offsets, advances = np.zeros((len(ids), 3), np.int32), np.ones(len(ids), np.int32)
    placeholders = [np.zeros(0, int)]
    for kind in media:
        for slots, grid in _match(kind, ids, documents, config):
            offsets[slots], advances[slots] = grid, 0
            advances[slots[-1]] = grid.max() + 1
            placeholders.append(slots)
    starts = advances.cumsum() - advances
    starts -= starts[np.searchsorted(documents, documents)]
    positions = np.zeros((*shape, 3), np.int32)
    positions[real] = starts[:, None] + offsets

    grids = np.concatenate([kind.grids for kind in media])
    patches, places = pack_patches([kind.pixels for kind in media], grids, config)
    cells = np.full(shape, -1, np.int32)
    cells.flat[np.flatnonzero(real)[np.concatenate(placeholders)]] = places
    arrays = {"positions": positions, "cells": cells, **patches._asdict()}
    return {f"_{name}": array for name, array in arrays.items()}


def split_media(batch: Mapping[str, Any], parts: int, most_cells: int = 0) -> dict[str, Any]:
    """Cut a prepared batch's rows into equal parts, and give each the patches of its own images.

    Each part has room for the cells of the fullest, and for `most_cells`.
    """
    if not getattr(batch["_cells"], "is_fully_addressable", True):
        raise ValueError(
            "a batch with images cannot be put together from what several hosts have prepared; "
            "give each host the whole batch, or use load_dataset"
        )
    patches = Patches(*(np.asarray(batch[f"_{name}"]) for name in Patches._fields))
    cells = np.array(batch["_cells"]).reshape(parts, -1)
    owned = [np.sort(part[part >= 0]) for part in cells]
    room = room_for(max(most_cells, *map(len, owned)))
    for part, own in zip(cells, owned, strict=True):
        part[part >= 0] = np.searchsorted(own, part[part >= 0])
    split = map(np.stack, zip(*(take_cells(patches, own, room) for own in owned), strict=True))
    arrays = {"cells": cells.reshape(batch["_cells"].shape), **Patches(*split)._asdict()}
    return {**batch, **{f"_{name}": array for name, array in arrays.items()}}


def _documents(text: dict[str, np.ndarray]) -> Int[np.ndarray, "B T"]:
    """Number the documents through the whole batch."""
    segments = text.get("segment_ids", np.zeros_like(text["input_ids"]))
    starts = segments != np.roll(segments, 1, axis=1)
    starts[:, 0] = True
    return starts.cumsum().reshape(starts.shape)


def _match(
    media: Media, ids: np.ndarray, documents: np.ndarray, config: VisionConfig
) -> Iterator[tuple[Int[np.ndarray, " cells"], Int[np.ndarray, "cells 3"]]]:
    """Yield each run of placeholders, with its (time, row, column) offsets."""
    slots = np.flatnonzero(ids == media.token_id)
    cells = len(media.pixels) // config.patches_per_cell
    if len(slots) != cells:
        items = f"{len(media.grids)} {media.kind}{'s' * (len(media.grids) != 1)}"
        raise ValueError(
            f"prepare: input_ids holds {len(slots)} {media.kind} placeholders (id "
            f"{media.token_id}); it needs {cells}, for the {items} in {ARRAY_NAMES[media.kind][0]}"
        )
    for number, (frames, *sides) in enumerate(media.grids):
        runs = frames if config.timestamps and media.kind == "video" else 1
        shape = (frames // runs, *(side // config.merge_size for side in sides))
        grid = np.indices(shape).reshape(3, -1).T
        grid[:, 0] = grid[:, 0].astype(np.float32) * media.time_steps[number]  # Rounds down.
        for _ in range(runs):
            run, slots = np.split(slots, [len(grid)])
            if run[-1] - run[0] >= len(run) or documents[run[0]] != documents[run[-1]]:
                raise ValueError(
                    f"prepare: {media.kind} {number} needs {len(run)} placeholders side by side, "
                    f"and input_ids breaks them up; are the {media.kind}s in the order of the text?"
                )
            yield run, grid
