"""Chat messages with images and videos to the arrays that a Qwen-VL's `prepare` takes."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from brojax.checkpoint._folder import read_json
from brojax.data._images import ImageSource, image_size, read_image
from brojax.data._media_parts import Part, kind_of, local, name_of, parts_of, source_of
from brojax.data._processor import Conversation, TextProcessor, as_batch, import_transformers
from brojax.models.qwen_vl._config import QwenVLConfig
from brojax.ops._checks import Checks

IMAGE_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
MOST_ELONGATED = 200  # The long side over the short one.


class _Video(NamedTuple):
    pixels: np.ndarray
    grid: tuple[int, int, int]
    seconds_per_step: float


class VisionProcessor(TextProcessor):
    """Also resizes images, cuts them into patches, and gives each its run of placeholders."""

    def __init__(
        self, folder: Path, config: QwenVLConfig, min_pixels: int | None, max_pixels: int | None
    ) -> None:
        check = Checks("load_processor")
        check.positive("min_pixels", min_pixels)
        check.at_least("max_pixels", max_pixels, min_pixels or 1)
        super().__init__(folder)
        self._folder, self._config, self._budget = folder, config, (min_pixels, max_pixels)
        # Where both exist, the tokenizer's own template may be one for text alone.
        legacy = folder / "chat_template.json"
        if legacy.exists() and not (folder / "chat_template.jinja").exists():
            self.tokenizer.chat_template = read_json(legacy).get("chat_template")

    def __call__(
        self,
        text: str | Sequence[str] | None = None,
        *,
        messages: Conversation | Sequence[Conversation] | None = None,
        images: ImageSource | Sequence[ImageSource] | None = None,
        add_generation_prompt: bool = True,
    ) -> dict[str, np.ndarray]:
        """Return the text's arrays, and `pixel_values` and `image_grid_thw` if there are images.

        A message's content may be a list of parts:

            {"type": "text", "text": "What is this?"}
            {"type": "image", "image": path_or_pillow_image_or_array}
            {"type": "video", "video": frames, "fps": 2.0}

        Args:
            images: in reading order, one for each `<|image_pad|>` in `text`, or for each part of
                `messages` that is only `{"type": "image"}`.
        """
        spare = (
            list(images) if isinstance(images, list | tuple) else [images] * (images is not None)
        )
        videos: list[_Video] = []
        chats = None
        if messages is not None:
            chats = [self._with_timestamps(chat, videos) for chat in as_batch(messages)]
            found = [source_of(part) for chat in chats for part in parts_of(chat, "image")]
            spare = _fill_places(found, spare)
        arrays = super().__call__(text, messages=chats, add_generation_prompt=add_generation_prompt)

        sources = [local(source) for source in spare]
        rows = [
            ids[mask == 1]
            for ids, mask in zip(arrays["input_ids"], arrays["attention_mask"], strict=True)
        ]
        rows = self._expanded(rows, "image", [self._count_tokens(source) for source in sources])
        rows = self._expanded(rows, "video", [n for video in videos for n in self._runs(video)])
        return self._pad(rows) | self._image_arrays(sources) | self._video_arrays(videos)

    @functools.cached_property
    def _image_processor(self) -> Any:
        if not any(self._folder.glob("*processor_config.json")):
            raise FileNotFoundError(
                f"{self._folder} has no preprocessor_config.json, which says how to read images"
            )
        processor = import_transformers().Qwen2VLImageProcessorPil.from_pretrained(self._folder)
        size, (least, most) = processor.size, self._budget
        size.longest_edge = most or max(size.longest_edge, least or 0)  # Both are areas.
        size.shortest_edge = least or min(size.shortest_edge, size.longest_edge)
        return processor

    def _render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        """Templates know a part by its keys, so each keeps only those of its own kind."""

        def bare(part: Part) -> Part:
            kind = kind_of(part)
            return {"type": kind, "text": part["text"]} if kind == "text" else {"type": kind}

        return super()._render(
            _map_parts(conversation, lambda part: [bare(part)]), add_generation_prompt
        )

    def _count_tokens(self, source: ImageSource) -> int:
        """How many placeholders an image takes. This reads only a file's header."""
        width, height = image_size(source)
        if max(width, height) > MOST_ELONGATED * min(width, height):
            raise ValueError(
                f"{name_of(source)} is {width} x {height}; its aspect ratio must be at most "
                f"{MOST_ELONGATED} to 1"
            )
        patches = self._image_processor.get_number_of_image_patches(height, width)
        return patches // self._config.vision.patches_per_cell

    def _expanded(self, rows: Sequence[Any], kind: str, counts: Sequence[int]) -> list[Any]:
        """Repeat the placeholders of one kind, each as often as its entry of `counts` says."""
        ids = np.concatenate(rows)
        token_id = getattr(self._config, f"{kind}_token_id")
        marks = ids == token_id
        if marks.sum() != len(counts):
            token = self.tokenizer.convert_ids_to_tokens(token_id)
            raise ValueError(
                f"the text holds {marks.sum()} of the placeholder {token}, and the {kind}s that "
                f"were given need {len(counts)}"
            )
        repeats = np.ones(len(ids), int)
        repeats[marks] = counts
        row_repeats = np.split(repeats, np.cumsum([len(row) for row in rows[:-1]], dtype=int))
        return list(map(np.repeat, rows, row_repeats))

    def _image_arrays(self, sources: Sequence[ImageSource]) -> dict[str, np.ndarray]:
        if not sources:
            return {}
        # One at a time, so that only one is ever held at its full size.
        each = [self._image_processor(read_image(s), return_tensors="np") for s in sources]
        return {name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]}

    def _with_timestamps(self, conversation: Conversation, videos: list[_Video]) -> Conversation:
        """Read each video into `videos`, and write out its times if the model needs them."""
        vision = self._config.vision

        def parts(part: Part) -> Iterator[Part]:
            if kind_of(part) != "video":
                yield part
                return
            video, times = self._read_video(part)
            videos.append(video)
            for time in times if vision.timestamps else ():
                yield from ({"type": "text", "text": f"<{time:.1f} seconds>"}, {"type": "video"})
            if not vision.timestamps:
                yield {"type": "video"}

        return _map_parts(conversation, parts)

    def _read_video(self, part: Part) -> tuple[_Video, np.ndarray]:
        """Return the video, and the time in the middle of each patch's frames."""
        frames, fps = source_of(part), part.get("fps", 2.0)
        if frames is None or isinstance(frames, str | os.PathLike) or not len(frames):
            raise ValueError(
                "a video needs to be its frames: a list of images, or an array of them"
            )
        Checks("the video").require(0 < fps < math.inf, "fps", f"is {fps}", "to be above 0")
        frames = [local(frame) for frame in frames]
        if len(sizes := sorted(set(map(image_size, frames)))) > 1:
            raise ValueError(f"a video has frames of different sizes: {sizes[0]} and {sizes[1]}")
        self._count_tokens(frames[0])
        arrays = self._image_arrays(frames)

        # A still fills all frames of its patches. Take one of those from each of several stills.
        channels, span, *_ = self._config.vision.patch_shape
        _, rows, columns = arrays["image_grid_thw"][0]
        stills = arrays["pixel_values"].reshape(len(frames), rows * columns, channels, span, -1)
        steps = math.ceil(len(frames) / span)
        chosen = np.minimum(np.arange(steps * span), len(frames) - 1).reshape(steps, span)
        pixels = np.moveaxis(stills[:, :, :, 0][chosen], 1, 3).reshape(steps * rows * columns, -1)
        times = (chosen[:, 0] / fps + chosen[:, -1] / fps) / 2
        return _Video(pixels, (steps, rows, columns), span / fps), times

    def _runs(self, video: _Video) -> list[int]:
        runs = video.grid[0] if self._config.vision.timestamps else 1
        return [len(video.pixels) // self._config.vision.patches_per_cell // runs] * runs

    def _video_arrays(self, videos: Sequence[_Video]) -> dict[str, np.ndarray]:
        if not videos:
            return {}
        pixels, grids, seconds = zip(*videos, strict=True)
        arrays = {"pixel_values_videos": np.concatenate(pixels), "video_grid_thw": np.array(grids)}
        if self._config.vision.tokens_per_second is not None:
            arrays["second_per_grid_ts"] = np.array(seconds, np.float32)
        return arrays


def _map_parts(conversation: Conversation, replace: Any) -> list[Mapping[str, Any]]:
    """A copy in which each part has become the parts that `replace` gives for it."""
    return [
        {**message, "content": [new for part in message["content"] for new in replace(part)]}
        if isinstance(message.get("content"), list | tuple)
        else message
        for message in conversation
    ]


def _fill_places(found: list[Any], spare: list[Any]) -> list[Any]:
    places = sum(source is None for source in found)
    if places and places != len(spare):
        raise ValueError(
            f"the messages have {places} image parts that name no image, and images holds "
            f"{len(spare)}"
        )
    rest = iter(spare)
    return [next(rest) if source is None else source for source in found] + list(rest)
