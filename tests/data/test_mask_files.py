import numpy as np
import pytest
from PIL import Image, ImageDraw

from brojax.vision._mask_files import find_pairs, read_labels
from tests.models.sam.tiny import write_masks

LABELS = np.zeros((32, 48), np.uint8)
LABELS[8:16, 8:24], LABELS[16:24, 32:40] = 1, 2
BINARY = LABELS > 0


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("instances.png", LABELS, LABELS),
        ("16-bit.png", LABELS * np.uint16(300), LABELS),
        ("32-bit.tif", LABELS * np.int32(70_000), LABELS),
        ("float.tif", LABELS.astype(np.float32), LABELS),
        ("colours.png", np.uint8([[0, 0, 0], [9, 0, 0], [0, 9, 0]])[LABELS], LABELS),
        ("painted.png", np.uint8([[9, 9, 9, 0], [9, 0, 0, 255], [0, 9, 0, 255]])[LABELS], LABELS),
        ("overlay.png", np.uint8([[0, 0, 0, 0], [9, 0, 0, 100], [0, 9, 0, 100]])[LABELS], LABELS),
        ("alpha.png", np.uint8([[0, 0], [0, 255], [0, 255]])[LABELS], BINARY),
        ("1-bit.png", BINARY, BINARY),
        ("binary.JPG", np.roll(BINARY, 3, 1) * np.uint8(255), np.roll(BINARY, 3, 1)),
    ],
)
def test_masks_as_tools_save_them(tmp_path, name, stored, expected):
    Image.fromarray(stored).save(tmp_path / name)
    labels = read_labels(tmp_path / name)
    np.testing.assert_array_equal(np.unique(labels, return_inverse=True)[1], expected)


@pytest.mark.parametrize(
    ("entries", "palette"),
    [
        pytest.param([1, 0, 2], [9, 0, 0, 0, 0, 0, 0, 9, 0], id="black is not first"),
        pytest.param([0, 1, 2], [255, 255, 255, 9, 0, 0, 0, 9, 0], id="no black"),
        pytest.param([0, 1, 2], [0, 0, 0, 9, 0, 0, 9, 0, 0], id="a colour twice"),
    ],
)
def test_the_background_of_a_palette(tmp_path, entries, palette):
    image = Image.fromarray(np.uint8(entries)[LABELS])
    image.putpalette(palette)
    image.save(tmp_path / "mask.png")
    labels = read_labels(tmp_path / "mask.png")
    np.testing.assert_array_equal(np.unique(labels, return_inverse=True)[1], LABELS)


def test_a_page_for_each_object_is_not_cut_to_the_first(tmp_path):
    first, second = (Image.fromarray(np.equal(LABELS, label)) for label in (1, 2))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match=r"stack\.tif has several pages"):
        read_labels(tmp_path / "stack.tif")


def test_a_white_background_is_not_taken_for_an_object(tmp_path):
    colours = np.uint8([[255, 255, 255], [9, 0, 0], [0, 9, 0]])
    Image.fromarray(colours[LABELS]).save(tmp_path / "drawn.png")
    with pytest.raises(ValueError, match=r"drawn\.png is drawn on white"):
        read_labels(tmp_path / "drawn.png")


def test_empty_masks_and_system_files_are_passed_over(tmp_path):
    write_masks(tmp_path, (2, 0, 1))
    for name in ("images/.DS_Store", "masks/._0.png", "masks/Thumbs.db"):
        (tmp_path / name).write_bytes(b"")
    found = [(image.name, mask.name, objects) for image, mask, objects in find_pairs(tmp_path)]
    assert found == [("0.jpg", "0.png", 2), ("2.jpg", "2.png", 1)]


def test_each_file_without_a_partner_is_named(tmp_path):
    (write_masks(tmp_path) / "masks/1.png").rename(tmp_path / "masks/one.png")
    with pytest.raises(ValueError, match=r"1\.jpg has no mask\n.*one\.png has no image"):
        find_pairs(tmp_path)


def smoothed_disc():
    large = Image.new("L", (800, 600))
    ImageDraw.Draw(large).circle((400, 300), 200, 255)
    return large.resize((80, 60))


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", Image.new("L", (60, 80)), r"0\.png is 60 x 80, and .*0\.jpg is 80 x 60"),
        ("0.png", Image.new("L", (80, 60)), "no mask in .* shows an object"),
        ("0.png", smoothed_disc(), r"0\.png has \d+ values, most of them along thin edges"),
        ("0.tif", Image.new("L", (80, 60)), r"0\.png and .*0\.tif have the same name"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named(tmp_path, name, mask, message):
    mask.save(write_masks(tmp_path, (1,)) / "masks" / name)
    with pytest.raises(ValueError, match=message):
        find_pairs(tmp_path)


def test_probabilities_are_not_taken_for_labels(tmp_path):
    Image.fromarray(LABELS * np.float32(0.3)).save(tmp_path / "soft.tif")
    with pytest.raises(ValueError, match="not whole numbers"):
        read_labels(tmp_path / "soft.tif")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="needs images/ and masks/"):
        find_pairs(tmp_path)
