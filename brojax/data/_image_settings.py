"""Reads what a checkpoint says about preparing images."""

import math
from collections.abc import Callable
from pathlib import Path

from brojax.checkpoint._folder import parse_json
from brojax.models._settings import Settings

Files = Callable[[str], bytes | None]  # The contents of a checkpoint's file, if it has one.

OLDER, NEWER = "preprocessor_config.json", "processor_config.json"


def files_in(folder: Path) -> Files:
    return lambda name: (folder / name).read_bytes() if (folder / name).exists() else None


def image_settings(files: Files) -> Settings:
    """transformers 5 saves them as a section of the newer file, which has the last word."""

    def read(name: str) -> Settings:
        content = files(name)
        return Settings({} if content is None else parse_json(content, name))

    values = read(NEWER).section("image_processor").values or read(OLDER).values
    values = {key: value for key, value in values.items() if value is not None}
    settings = Settings(values, "image processor's ")
    for key in ("do_resize", "do_rescale"):
        settings.one_of(key, True)
    settings.flag("do_normalize")
    if not settings.number("rescale_factor", 1):
        settings.refuse("rescale_factor", "a number above 0")
    for key, lowest in (("image_mean", -math.inf), ("image_std", 0)):
        value = values.get(key, 1)
        numbers = value if isinstance(value, list) and len(value) == 3 else [value]
        if not all(type(x) in (int, float) and lowest < x < math.inf for x in numbers):
            settings.refuse(key, "a number for each of red, green and blue")
    return settings
