import numpy as np
import pytest
from PIL import Image

import brojax
from brojax.cli import main
from tests.models.sam.tiny import photo, tiny_sam


@pytest.fixture
def segment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    brojax.save(tiny_sam(), "sam")
    for name in ("photo.png", "mask.png"):
        Image.fromarray(photo()).save(name)
    return lambda line: main(["segment", "sam", *line.split()])


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ("--point 35,9", ([[35, 9]],)),
        (
            "--exclude 2,3.5 --box 1,2,70,40 --point 35,9",
            ([[35, 9], [2, 3.5]], [1, 0], [1, 2, 70, 40], None, False),
        ),
    ],
)
def test_it_writes_the_best_mask_and_tints_it(segment, capsys, flags, prompt):
    with pytest.raises(SystemExit, match=r"^0$"):
        segment(f"photo.png {flags} --out cut")
    predictor = brojax.SamPredictor(tiny_sam())
    predictor.set_image(photo())
    masks, scores, _ = predictor.predict(*prompt)
    best = masks[scores.argmax()]
    with Image.open("cut/mask.png") as mask, Image.open("cut/overlay.png") as overlay:
        np.testing.assert_array_equal(mask, 255 * best)
        unmarked = np.s_[20:39, 10:60]
        np.testing.assert_array_equal(
            (np.asarray(overlay) != photo()).any(2)[unmarked], best[unmarked]
        )
    assert f"score {scores.max():.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("photo.png", "say which object"),
        ("photo.png --point 3", "in the form X,Y"),
        ("photo.png --point 70,3", "outside the image, which is 70 wide and 45 high"),
        ("photo.png --box 9,9,1,1", "from top left to bottom right"),
        ("photo.png --box 1,1,9,9 --box 2,2,9,9", "only once"),
        ("photo.png --point 1,1 --image-size 30", "multiple of 8"),
        ("sam/config.json --point 1,1", r"config\.json is not an image"),
        ("mask.png --point 1,1", r"would overwrite mask\.png"),
        ("~/mask.png --point 1,1", r"would overwrite /.*mask\.png"),
    ],
)
def test_a_mistake_gets_one_line(segment, line, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        segment(f"{line} --out .")
