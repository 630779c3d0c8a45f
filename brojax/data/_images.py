"""Image files, Pillow images and arrays, read as a viewer shows them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from brojax._disk import local_path

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 80_000_000
# Microscopes and scanners store 8, 10 or 12 bits in 16; at full scale those would be black.
_SENSOR_MAXIMA = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1)
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
# ImageOps.exif_transpose also rewrites the other tags, and fails on any of the wrong type.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: ImageSource) -> Image.Image:
    """An upright 8-bit RGB image, with anything transparent laid over white.

    Args:
        source: a path, a Pillow image, or an array [height, width] or [height, width, 1 to 4].
            Floats run from 0 to 1. Wide integers are taken as 8, 10, 12 or 16 bits, whichever is
            the first to hold the brightest pixel.
    """
    if not _is_file_or_pillow(source):
        image = _from_array(np.asarray(source), "the image")
    else:
        image = read_upright(source)
        if image.mode.startswith(("I", "F")):
            image = _from_array(np.asarray(image), _name(source))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Reading the result must not turn it again.
    return image


def image_size(source: ImageSource) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from a file's header alone."""
    if not _is_file_or_pillow(source):
        return _array_size(np.shape(source))  # type: ignore[arg-type]
    with _opened(source) as image:
        width, height = image.size
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def is_animation(source: ImageSource) -> bool:
    """A camera's JPEG may hold further pictures too, such as a preview."""
    if not _is_file_or_pillow(source):
        return False
    with _opened(source) as image:
        is_file = image is not source
        return is_file and image.format != "MPO" and getattr(image, "is_animated", False)


def read_upright(source: Any) -> Image.Image:
    """A file or Pillow image, decoded and turned upright, in the mode that it is stored in."""
    with _opened(source) as image:
        if (turn := _TURNS.get(_orientation(image))) is not None:
            return image.transpose(turn)
        image.load()
        return image


@contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    name = _name(source)
    if isinstance(source, Image.Image):
        _check_size(source.size, name)
        yield source
        return
    if not (path := local_path(source)).exists() or path.is_dir():
        raise FileNotFoundError(f"there is no image file {name}")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except Image.DecompressionBombError:
            raise ValueError(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{name} is not an image in a format that Pillow reads") from None
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{name} is a damaged or incomplete image: {error}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # PNG's own getexif decodes the pixels, to look for metadata after them that viewers ignore.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    _array_size(pixels.shape)
    if pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        maxima = _SENSOR_MAXIMA if pixels.dtype.kind in "iu" else (1,)
        if not 0 <= low <= high <= maxima[-1]:
            raise ValueError(
                f"{name} has {pixels.dtype} values from {low} to {high}; "
                f"they must lie between 0 and {maxima[-1]}"
            )
        white = next(maximum for maximum in maxima if high <= maximum)
        pixels = np.rint(pixels.astype(np.float32) * (255 / white)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _array_size(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 2 or shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise ValueError(
            f"an image array is [height, width] or [height, width, 1 to 4 channels], not {shape}"
        )
    _check_size((shape[1], shape[0]), "the image")
    return shape[1], shape[0]


def _check_size(size: tuple[int, int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise ValueError(
            f"{name} is {size[0]} x {size[1]}; the limit is 1 to {MAX_PIXELS:,} pixels"
        )


def _is_file_or_pillow(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Image.Image)


def _name(source: Any) -> str:
    return "the image" if isinstance(source, Image.Image) else str(source)
