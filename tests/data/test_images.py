import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from brojax.data._images import image_size, read_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., 0]


def as_rgb(grey):
    return np.repeat(grey[..., None], 3, axis=-1)


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("rgb.png", RGB, RGB),
        ("grey.png", GREY, as_rgb(GREY)),
        ("opaque.png", np.dstack([RGB, np.full_like(GREY, 255)]), RGB),
        ("clear.png", np.dstack([RGB, np.zeros_like(GREY)]), np.full_like(RGB, 255)),
        ("16-bit.png", GREY.astype(np.uint16) * 257, as_rgb(GREY)),
        ("12-bit.tif", np.rint(GREY * (4095 / 255)).astype(np.uint16), as_rgb(GREY)),
        ("8-in-16.tif", GREY.astype(np.uint16), as_rgb(GREY)),
        ("float.tif", (GREY / 255).astype(np.float32), as_rgb(GREY)),
    ],
)
def test_a_file_an_image_and_an_array_read_alike(tmp_path, name, stored, expected):
    Image.fromarray(stored).save(tmp_path / name)
    for source in (tmp_path / name, str(tmp_path / name), Image.fromarray(stored), stored):
        np.testing.assert_array_equal(read_image(source), expected)
        assert image_size(source) == (10, 6)


def test_a_palette_gives_its_colours(tmp_path):
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    image.putpalette(RGB.tobytes())
    image.save(tmp_path / "palette.png")
    np.testing.assert_array_equal(read_image(tmp_path / "palette.png"), RGB)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"sideways.{suffix}"
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), RGB)
    assert image_size(path) == (10, 6)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_applied_once_whatever_the_other_tags_hold(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "maker"
    Image.fromarray(RGB).save(tmp_path / "clean.png", exif=exif)
    with Image.open(tmp_path / "clean.png") as clean:
        expected = ImageOps.exif_transpose(clean)
    # The text now stands under a tag that holds a number.
    mistyped = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x28\x00\x02")
    assert mistyped != exif.tobytes()
    Image.fromarray(RGB).save(tmp_path / "odd.png", exif=mistyped)
    np.testing.assert_array_equal(read_image(read_image(tmp_path / "odd.png")), expected)


def test_a_truncated_file_has_a_size_but_no_pixels(tmp_path):
    path = tmp_path / "cut.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:100])
    assert image_size(path) == (10, 6)
    with pytest.raises(ValueError, match=r"cut\.png is a damaged or incomplete image"):
        read_image(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not an image"),
        (b"some notes", "is not an image"),
        (b"P5 10000 10000 255 ", "over the limit of 80,000,000 pixels"),
        (b"P5 90000 90000 255 ", "over the limit of 80,000,000 pixels"),
    ],
)
@pytest.mark.parametrize("read", [read_image, image_size])
def test_a_bad_file_is_named(tmp_path, read, content, message):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.png.*{message}"):
        read(tmp_path / "bad.png")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (RGB.transpose(2, 0, 1), "1 to 4 channels"),
        (RGB.astype(np.float32), "between 0 and 1"),
        (np.full((2, 2), np.nan), "between 0 and 1"),
        (RGB[:0], "10 x 0"),
    ],
)
def test_an_array_that_is_no_image_is_refused(array, message):
    with pytest.raises(ValueError, match=message):
        read_image(array)
