"""Chat messages with images and videos to the arrays that a Qwen-VL's `prepare` takes."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brojax.checkpoint._folder import read_json
from brojax.data._image_settings import OLDER, files_in, image_settings
from brojax.data._images import ImageSource, image_size, read_image
from brojax.data._media_parts import Part, local, name_of, replace_parts, source_of
from brojax.data._processor import Conversation, TextProcessor, as_batch, import_transformers
from brojax.data._video import Video, frames_of, video_arrays
from brojax.models.qwen_vl._config import QwenVLConfig
from brojax.ops._checks import Checks

IMAGE_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
MOST_ELONGATED = 200  # The long side over the short one.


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
        self._image_token_id, self._video_token_id = config.image_token_id, config.video_token_id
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
        chat_template_kwargs: Mapping[str, Any] | None = None,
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
        vision = self._config.vision
        listed = (
            list(images) if isinstance(images, list | tuple) else [images] * (images is not None)
        )
        in_messages: list[Any] = []
        videos: list[Video] = []

        def take_out(kind: str, part: Part) -> list[Part]:
            if kind == "video":
                frames, fps = frames_of(part)
                self._image_lengths(frames[:1])  # Refuses an extreme aspect ratio.
                videos.append(Video.of_stills(self._image_arrays(frames), fps, vision))
                return videos[-1].parts(vision)
            if kind == "image":
                in_messages.append(source_of(part))
                return [{"type": "image"}]
            return [{"type": "text", "text": part["text"]}]  # A template knows a part by its keys.

        chats = (
            None if messages is None else [replace_parts(c, take_out) for c in as_batch(messages)]
        )
        sources = _fill_places(in_messages, list(map(local, listed)))
        arrays = super().__call__(
            text,
            messages=chats,
            add_generation_prompt=add_generation_prompt,
            chat_template_kwargs=chat_template_kwargs,
        )
        rows: list[Any] = list(map(np.compress, arrays["attention_mask"], arrays["input_ids"]))
        rows = self._expanded(rows, "image", self._image_lengths(sources))
        rows = self._expanded(rows, "video", [n for video in videos for n in video.lengths(vision)])
        return self._pad(rows) | self._image_arrays(sources) | video_arrays(videos, vision)

    @functools.cached_property
    def _image_processor(self) -> Any:
        settings, vision = image_settings(files_in(self._folder)), self._config.vision
        if not settings.values:
            raise FileNotFoundError(f"{self._folder} has no {OLDER}, or none with a setting in it")
        settings.size("min_pixels", None)
        settings.size("max_pixels", None)
        patching = {
            "patch_size": vision.patch_size,
            "merge_size": vision.merge_size,
            "temporal_patch_size": vision.frames_per_patch,
        }
        for key, value in patching.items():
            settings.one_of(key, value)
        processor = import_transformers().Qwen2VLImageProcessorPil.from_dict(
            {**settings.values, **patching}
        )
        size, (least, most) = processor.size, self._budget
        size.longest_edge = most or max(size.longest_edge, least or 0)  # Both are areas.
        size.shortest_edge = least or min(size.shortest_edge, size.longest_edge)
        return processor

    def _image_lengths(self, images: Sequence[ImageSource]) -> list[int]:
        def patches(image: ImageSource) -> int:
            width, height = image_size(image)
            if max(width, height) > MOST_ELONGATED * min(width, height):
                raise ValueError(
                    f"{name_of(image)} is {width} x {height}; its aspect ratio must be at most "
                    f"{MOST_ELONGATED} to 1"
                )
            return self._image_processor.get_number_of_image_patches(height, width)

        return [patches(image) // self._config.vision.patches_per_cell for image in images]

    def _image_arrays(self, images: Sequence[ImageSource]) -> dict[str, np.ndarray]:
        if not images:
            return {}
        # One at a time, so that only one is ever held at its full size.
        each = [self._image_processor(read_image(image), return_tensors="np") for image in images]
        return {name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]}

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


def _fill_places(found: list[Any], spare: list[Any]) -> list[Any]:
    """Put the spare images where none was found. With no such place, they come last."""
    places = sum(source is None for source in found)
    if places and places != len(spare):
        raise ValueError(
            f"the messages have {places} image parts that name no image, and images holds "
            f"{len(spare)}"
        )
    rest = iter(spare)
    return [next(rest) if source is None else source for source in found] + list(rest)
