import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from tests.models.qwen_vl.support import CONFIGS, IMAGE, prompts


def abstract(config):
    return nnx.eval_shape(lambda: brojax.from_config(config, rngs=nnx.Rngs(0)))


@pytest.fixture(scope="module")
def model():
    return abstract(CONFIGS["qwen2_5_vl"])


def test_text_resumes_after_the_longer_side_of_an_image(model):
    time, rows, columns = model.prepare(**prompts([3, (4, 6), 2]))["_positions"][0].T
    assert time.tolist() == [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7]
    assert rows.tolist() == [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7]
    assert columns.tolist() == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7]


def test_a_videos_time_follows_its_seconds(model):
    batch = model.prepare(**prompts([1, (3, 2, 2), 1]), second_per_grid_ts=[1.5])
    assert batch["_positions"][0, :, 0].tolist() == [0, 1, 5, 10, 11]


def test_shapes_follow_only_the_bucket(model):
    def shapes(*row):
        return jax.tree.map(np.shape, model.prepare(**prompts(row), pad_to=1100))

    assert shapes((16, 24)) == shapes(*[(2, 2)] * 128) == shapes((2, 10, 10), 1, (2, 30))
    sizes = {shapes((2, width))["_pixels"][0] for width in range(2, 2050, 62)}
    assert sizes == {256, 512, 1024, 1536, 2048, 3072, 4096}


def test_text_alone_adds_nothing(model):
    assert model.prepare(**prompts([5]), pixel_values=None).keys() == {
        "input_ids",
        "attention_mask",
    }


TWO = prompts([1, (2, 4), 1, (4, 4), 1])
VIDEO = prompts([1, (2, 2, 2)])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input_ids": [[1, IMAGE]]}, "holds 1 image placeholders .* needs 0, for the 0 images"),
        (TWO | {"input_ids": np.full((1, 9), IMAGE)}, "holds 9 image placeholders .* needs 6"),
        (
            TWO | {"image_grid_thw": TWO["image_grid_thw"][::-1]},
            "image 0 needs 4 placeholders side",
        ),
        (TWO | {"segment_ids": np.arange(9)[None] // 6}, "image 1 needs 4 placeholders side"),
        (TWO | {"image_grid_thw": None}, "pixel_values is given; it needs image_grid_thw too"),
        (TWO | {"pixel_values": TWO["pixel_values"][1:]}, "has 23 patches; it needs the 24"),
        (TWO | {"pixel_values": np.zeros((1, 3, 8, 8))}, r"it needs \[patches, 24\]"),
        (TWO | {"image_grid_thw": [[1, 3, 8]]}, "holds 3; it needs .* multiples of 2"),
        (TWO | {"image_grid_thw": [[1, -4, -6]]}, "sizes above 0"),
        (VIDEO | {"second_per_grid_ts": [1, 1]}, "second_per_grid_ts has shape"),
        (VIDEO | {"second_per_grid_ts": [np.nan]}, "second_per_grid_ts holds nan"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(model, arrays, message):
    with pytest.raises(ValueError, match=message):
        model.prepare(**arrays)


def test_arrays_that_were_not_prepared_are_refused(model):
    with pytest.raises(TypeError, match=r"pass it what model\.prepare returns"):
        jax.eval_shape(lambda model: model(**TWO), model)
    with pytest.raises(TypeError, match=r"pass it what model\.prepare returns"):
        brojax.generate(model, TWO, max_new_tokens=1)


@pytest.mark.parametrize(
    ("model_type", "section", "changes"),
    [
        ("qwen2_vl", "vision_config", {"hidden_size": 16}),
        ("qwen2_vl", "vision_config", {"hidden_act": "relu6"}),
        ("qwen2_vl", "rope_scaling", {"mrope_section": [2, 2, 2]}),
        ("qwen2_5_vl", "rope_scaling", {"mrope_section": [4, 4]}),
        ("qwen2_5_vl", "vision_config", {"window_size": 3}),
        ("qwen3_vl", "vision_config", {"num_heads": 8}),
        ("qwen3_vl", "vision_config", {"num_position_embeddings": 24}),
    ],
)
def test_a_setting_that_cannot_work_is_named(model_type, section, changes):
    config = CONFIGS[model_type]
    with pytest.raises(ValueError, match=rf"the config's {section}\.{next(iter(changes))} is"):
        abstract(config | {section: config[section] | changes})
