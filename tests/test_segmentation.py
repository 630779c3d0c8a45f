import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import brojax
from tests.models.sam.tiny import SAM, photo, tiny_sam
from tests.support import assert_close, compilations


@pytest.fixture(scope="module")
def predictor():
    predictor = brojax.SamPredictor(tiny_sam())
    predictor.set_image(photo())
    return predictor


def test_masks_equal_the_model_on_an_image_fitted_by_hand(predictor):
    sam, fitted = tiny_sam(), np.zeros((1, 3, 40, 40), np.float32)
    small = np.asarray(Image.fromarray(photo()).resize((40, 26), Image.Resampling.BILINEAR)) / 255
    fitted[0, :, :26] = np.moveaxis((small - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), 2, 0)

    @jax.jit
    def by_hand(sam, batch):
        coarse, scores = (x[0, 0] for x in sam(**batch))
        square = jax.image.resize(coarse, (3, 40, 40), "bilinear")
        return jax.image.resize(square[:, :26], (3, 45, 70), "bilinear"), scores, coarse

    point = [[[[35 * 40 / 70, 9 * 26 / 45]]]]
    expected = by_hand(sam, sam.prepare(pixel_values=fitted, input_points=point))
    assert_close(predictor.predict([[35, 9]], return_logits=True), expected, 1e-4)
    masks = predictor.predict([[35, 9]])[0]
    assert 0 < masks.mean() < 1
    np.testing.assert_array_equal(masks, np.asarray(expected[0]) > 0)


def test_many_objects_equal_one_at_a_time_and_compile_nothing_more(predictor):
    points, labels = [[[35, 9]], [[3, 4], [60, 40], [69, 44]]], [[1], [1, 0, 1]]
    first = predictor.predict(points[0], labels[0])
    with compilations() as compiled:
        second = predictor.predict(np.array(points[1]), np.array(labels[1]))
        together = predictor.predict_many(points, labels)
    assert not compiled
    np.testing.assert_equal(together, tuple(map(np.stack, zip(first, second, strict=True))))


def test_boxes_with_rough_masks_of_their_own(predictor):
    boxes = np.array([[0, 0, 70, 45], [10, 5, 30, 40]])
    rough = np.random.default_rng(0).standard_normal((2, 1, 20, 20))
    together = predictor.predict_many(boxes=boxes, mask_input=rough, multimask_output=False)
    assert [x.shape for x in together] == [(2, 1, 45, 70), (2, 1), (2, 1, 20, 20)]
    own, swapped = (
        predictor.predict(box=boxes[1:], mask_input=mask, multimask_output=False)
        for mask in rough[::-1]
    )
    np.testing.assert_equal(own, tuple(x[1] for x in together))
    assert not np.allclose(own[2], swapped[2])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "there is no prompt"),
        ({"point_coords": [[10, 45]]}, r"\(10, 45\) is outside .* 70 wide and 45 high"),
        ({"box": [-1, 0, 9, 9]}, r"box \(-1, 0, 9, 9\) is outside"),
        ({"point_coords": [10, 4]}, r"point_coords .* \[P, 2\]"),
        ({"point_coords": np.zeros((0, 2))}, "point_coords is empty"),
        ({"box": [1, 2, 3]}, r"box .* \[4\]"),
    ],
)
def test_a_bad_prompt_is_named(predictor, prompt, message):
    with pytest.raises(ValueError, match=message):
        predictor.predict(**prompt)


def test_an_image_comes_first():
    with pytest.raises(RuntimeError, match="set_image"):
        brojax.SamPredictor(tiny_sam()).predict([[1, 1]])


def test_a_prediction_has_no_dropout_and_leaves_the_models_mode(predictor):
    config = SAM | {"vision_config": SAM["vision_config"] | {"attention_dropout": 0.5}}
    sam = nnx.eval_shape(lambda: brojax.from_config(config, rngs=nnx.Rngs(0)))
    nnx.update(sam, nnx.state(tiny_sam()))
    dropouts = [block.attn.attention_dropout for block in sam.vision_encoder.layers]
    for dropout in dropouts:
        dropout.rngs = nnx.Rngs(0).default
    dropping = brojax.SamPredictor(sam)
    dropping.set_image(photo())
    assert_close(*(each.predict([[9, 9]], return_logits=True) for each in (dropping, predictor)))
    assert {(dropout.rate, dropout.deterministic) for dropout in dropouts} == {(0.5, False)}
