"""A video as a prompt or a row gives it, and as a model sees it."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from brojax.data._fields import Fields, described, is_blank
from brojax.data._images import read_image
from brojax.data._video_files import frames_at

Part = dict[str, Any]  # Of a message.

_MOVING = (".gif", ".mpg", ".mpeg")  # Pillow knows these too.
_CHOICES_OF_FRAMES = (
    "nframes",
    "num_frames",
    "min_frames",
    "max_frames",
    "video_start",
    "video_end",
)


@dataclasses.dataclass(frozen=True)
class Video:
    source: Any  # A file, or frames. None marks a place.
    fps: float | None = None  # How many frames to take from a second of a file, or make a second.

    def __post_init__(self) -> None:
        is_rate = isinstance(self.fps, numbers.Real) and 0 < self.fps < math.inf
        if not (is_rate or self.fps is None):
            raise ValueError(
                f"the video's fps is {described(self.fps)}; it needs to be a number above 0"
            )
        if not (self.source is None or self.is_file or _has_frames(self.source)):
            raise ValueError(
                f"a video is {described(self.source)}; it needs to be a file's path, a list of "
                "images, or an array of them"
            )

    @property
    def is_file(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    def filled(self, other: "Video") -> "Video":
        """A place may say the rate of the video that takes it."""
        return Video(other.source, other.fps or self.fps)


@dataclasses.dataclass(frozen=True)
class Clip:
    """The frames that a processor has chosen of a video. Those of a file stay in the file."""

    source: Path | list[Any]
    indices: tuple[int, ...]
    size: tuple[int, int]  # The width and height that they are scaled to.
    fps: float  # Of the chosen frames.
    parts: list[Part]  # What stands for it in a message.
    lengths: list[int]  # The tokens of each video among those parts.

    def frames(self) -> Iterator[Image.Image]:
        if isinstance(self.source, Path):
            return map(read_image, frames_at(self.source, self.indices))
        return map(read_image, self.source)


def take_video(part: Fields, source: Any) -> Video:
    video = Video(_unwrapped(source), part.take("fps"))
    if video.is_file and (key := part.key(*_CHOICES_OF_FRAMES)):
        raise ValueError(f"a part of a message sets {key}; cut the video, or set the part's fps")
    return video


def listed_videos(value: Any) -> list[Video]:
    """One or several. A list of still images is one video."""
    if is_blank(value := list(value) if isinstance(value, tuple) else value):
        return []
    items = value if isinstance(value, list) and not _is_still(value[0]) else [value]
    return [item if isinstance(item, Video) else Video(_unwrapped(item)) for item in items]


def _unwrapped(source: Any) -> Any:
    """A table holds a file as an object with its path."""
    return source.get("path") or source if isinstance(source, Mapping) else source


def _has_frames(source: Any) -> bool:
    is_sequence = isinstance(source, list | tuple) or getattr(source, "ndim", 0) >= 3
    return is_sequence and len(source) > 0


def _is_still(item: Any) -> bool:
    if isinstance(item := _unwrapped(item), str | os.PathLike):
        suffix = Path(item).suffix.lower()
        is_image = suffix in Image.registered_extensions() and suffix not in _MOVING
        return is_image or str(item).startswith("data:image")
    return isinstance(item, Image.Image | bytes | Mapping) or getattr(item, "ndim", 4) < 4
