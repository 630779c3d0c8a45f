"""Chooses a video's frames, and makes its patches out of theirs, each cut up as a still image.

A step is the frames that share their patches: two, in every published model.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from brojax._disk import local_path
from brojax.data._images import image_size, is_animation
from brojax.data._media_parts import local, name_of
from brojax.data._video_files import Extent, extent_of
from brojax.data._videos import Clip, Part, Video
from brojax.models._settings import Settings
from brojax.models.qwen_vl._vision_config import VisionConfig
from brojax.vision._image_budget import frame_size, require_proportion

_USUAL_FPS = 2.0


def clip_of(video: Video, settings: Settings, config: VisionConfig) -> Clip:
    """A file is sampled, and of a list of frames all are used."""
    source: Any
    if video.is_file:
        extent = extent_of(source := local_path(local(video.source)))
        indices = sampled(extent, video.fps, settings, config)
    else:
        source = [local(frame) for frame in video.source]
        if moving := next(filter(is_animation, source), None):
            raise ValueError(
                f"{name_of(moving)} is an animation, in a list of frames; give it as the `video` "
                "of a part of a message"
            )
        if len(sizes := sorted(set(map(image_size, source)))) > 1:
            raise ValueError(f"a video has frames of different sizes: {sizes[0]} and {sizes[1]}")
        extent = Extent(len(source), video.fps or _USUAL_FPS, sizes[0])
        indices = np.arange(len(source))
    require_proportion(extent.size, name_of(source if video.is_file else source[0]))
    size = frame_size(extent.size, len(indices), settings, config)

    span = config.frames_per_patch
    steps = np.pad(indices, (0, -len(indices) % span), "edge").reshape(-1, span) / extent.fps
    cells = math.prod(size) // config.patch_size**2 // config.patches_per_cell
    parts: list[Part] = [{"type": "video"}]
    lengths = [len(steps) * cells]
    if config.timestamps:
        stamps = (f"<{(times[0] + times[-1]) / 2:.1f} seconds>" for times in steps)
        parts = [part for text in stamps for part in ({"type": "text", "text": text}, *parts)]
        lengths = [cells] * len(steps)
    fps = len(indices) / extent.frames * extent.fps
    return Clip(source, tuple(indices.tolist()), size, fps, parts, lengths)


def sampled(
    extent: Extent, fps: float | None, settings: Settings, config: VisionConfig
) -> Int[np.ndarray, " frames"]:
    """Evenly spread frames. Up to Qwen2.5-VL they fill whole steps, and stop short of the end."""
    total, span = extent.frames, config.frames_per_patch
    if fps is None and (count := settings.size("num_frames", None)):
        count = count if config.timestamps else round(count / span) * span
    else:
        count = int(total / extent.fps * (fps or settings.number("fps", 0) or _USUAL_FPS))
        count = min(max(count, settings.size("min_frames", 4)), settings.size("max_frames", 768))
    count = min(count, total)
    if config.timestamps:
        return np.linspace(0, total - 1, count).round().astype(int)
    count = max(count - count % span, 1)
    return np.arange(count) * total // count


def video_arrays(clips: Sequence[Clip], cut_up: Any, config: VisionConfig) -> dict[str, np.ndarray]:
    """`cut_up` is the image processor that has the settings for videos."""
    span, pixels = config.frames_per_patch, list[np.ndarray]()
    for before, clip in zip([None, *clips], clips, strict=False):
        # Both sides of a pair show the same file.
        is_again = before is not None and isinstance(clip.source, Path) and before == clip
        pixels.append(pixels[-1] if is_again else _patches(clip, cut_up, config))
    grids = [
        (math.ceil(len(clip.indices) / span), *(n // config.patch_size for n in clip.size[::-1]))
        for clip in clips
    ]
    arrays = {"pixel_values_videos": np.concatenate(pixels), "video_grid_thw": np.array(grids)}
    if config.tokens_per_second is not None:
        arrays["second_per_grid_ts"] = np.array([span / clip.fps for clip in clips], np.float32)
    return arrays


def _patches(clip: Clip, cut_up: Any, config: VisionConfig) -> Float[np.ndarray, "patches values"]:
    span, area = config.frames_per_patch, config.patch_size**2
    shape = (math.prod(clip.size) // area, config.channels, span, area)
    pixels = np.empty((math.ceil(len(clip.indices) / span), *shape), np.float32)
    for number, frame in enumerate(clip.frames()):
        still = cut_up(frame.resize(clip.size, cut_up.resample), do_resize=False)["pixel_values"]
        # A still fills every frame of its patches, so the last also fills the rest of its step.
        step, slot = divmod(number, span)
        pixels[step, :, :, slot:] = np.reshape(still, shape)[:, :, slot:]
    return pixels.reshape(-1, math.prod(shape[1:]))
