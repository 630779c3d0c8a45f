import pytest

import brojax
from brojax.cli import main
from tests.models.qwen_vl.support import asking, picture, write_vision_checkpoint
from tests.tiny import write_chat_checkpoint

MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_vision_checkpoint(tmp_path_factory.mktemp("vision"))
    picture(24, 8).save(folder / "a.png")
    picture(4, 12, seed=1).save(folder / "b.jpg")
    return folder


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.mark.parametrize("marked", [False, True])
def test_generate_answers_about_the_images_in_order(folder, capsys, marked):
    a, b = folder / "a.png", folder / "b.jpg"
    prompt, parts = (f"{MARKER}or{MARKER}", (a, "or", b)) if marked else ("or", (a, b, "or"))
    flags = ["--image", a, "--image", b, "--max-pixels", 64, "--max-new-tokens", 12]
    assert run("generate", folder, prompt, *flags) == 0
    model, processor = brojax.load(folder), brojax.load_processor(folder, max_pixels=64)
    batch = model.prepare(**processor(messages=asking(*parts)))
    answer = processor.decode(brojax.generate(model, batch, max_new_tokens=12)[0])
    assert capsys.readouterr().out.rstrip("\n\ufffd") == answer.rstrip("\n\ufffd") != ""


def test_generate_names_what_is_wrong_with_an_image(folder, tmp_path):
    assert "missing.png" in run("generate", folder, "?", "--image", tmp_path / "missing.png")
    assert "is not an image" in run("generate", folder, "?", "--image", folder / "config.json")
    text_only = write_chat_checkpoint(tmp_path)
    assert "reads only text" in run("generate", text_only, "?", "--image", folder / "a.png")
