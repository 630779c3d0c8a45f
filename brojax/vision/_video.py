"""Makes a video's patches out of those of its frames, each cut up as a still image."""

import math
import os
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from brojax.data._images import image_size
from brojax.data._media_parts import local
from brojax.models.qwen_vl._vision_config import VisionConfig
from brojax.ops._checks import Checks

Part = dict[str, str]  # Of a message.


class Video(NamedTuple):
    """A step is the frames that share their patches: two, in every published model."""

    pixels: Float[np.ndarray, "patches values"]
    grid: tuple[int, int, int]  # Steps, rows and columns.
    seconds_per_step: float
    times: Float[np.ndarray, " steps"]  # The middle of each step, in seconds.

    @classmethod
    def of_stills(cls, stills: dict[str, np.ndarray], fps: float, config: VisionConfig) -> Self:
        """A still fills every frame of its patches, so take one of those from each."""
        frames, (_, rows, columns) = len(stills["image_grid_thw"]), stills["image_grid_thw"][0]
        span = config.frames_per_patch
        steps = math.ceil(frames / span)
        chosen = np.minimum(np.arange(steps * span), frames - 1).reshape(steps, span)
        pixels = stills["pixel_values"].reshape(frames, rows * columns, config.channels, span, -1)
        pixels = np.moveaxis(pixels[:, :, :, 0][chosen], 1, 3).reshape(steps * rows * columns, -1)
        times = (chosen[:, 0] / fps + chosen[:, -1] / fps) / 2
        return cls(pixels, (steps, rows, columns), span / fps, times)

    def parts(self, config: VisionConfig) -> list[Part]:
        """What stands for the video in a message."""
        if not config.timestamps:
            return [{"type": "video"}]
        stamps = ({"type": "text", "text": f"<{time:.1f} seconds>"} for time in self.times)
        return [part for stamp in stamps for part in (stamp, {"type": "video"})]

    def lengths(self, config: VisionConfig) -> list[int]:
        """How many placeholders each video among its `parts` takes."""
        runs = self.grid[0] if config.timestamps else 1
        return [len(self.pixels) // config.patches_per_cell // runs] * runs


def frames_of(frames: Any, fps: float) -> tuple[list[Any], float]:
    """A video part's frames, and how many of them make a second."""
    if frames is None or isinstance(frames, str | os.PathLike) or not len(frames):
        raise ValueError("a video needs to be its frames: a list of images, or an array of them")
    Checks("the video").require(0 < fps < math.inf, "fps", f"is {fps}", "to be above 0")
    frames = [local(frame) for frame in frames]
    if len(sizes := sorted(set(map(image_size, frames)))) > 1:
        raise ValueError(f"a video has frames of different sizes: {sizes[0]} and {sizes[1]}")
    return frames, fps


def video_arrays(videos: list[Video], config: VisionConfig) -> dict[str, np.ndarray]:
    if not videos:
        return {}
    pixels, grids, seconds, _ = zip(*videos, strict=True)
    arrays = {"pixel_values_videos": np.concatenate(pixels), "video_grid_thw": np.array(grids)}
    if config.tokens_per_second is not None:
        arrays["second_per_grid_ts"] = np.array(seconds, np.float32)
    return arrays
