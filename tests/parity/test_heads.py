import copy

import jax
import numpy as np
import pytest
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

import brojax
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.parity.support import (
    as_torch,
    assert_same_gradients,
    assert_saves_what_it_loaded,
    randomised,
)
from tests.support import assert_close
from tests.tiny import LLAMA, QWEN3_MOE, token_ids
from tests.tiny_hybrids import QWEN3_NEXT

pytestmark = pytest.mark.parity

MASK = np.array([[1] * 8, [0] * 3 + [1] * 5, [1] * 4 + [0] * 4])
ARRAYS = {"input_ids": token_ids(3, 8) * MASK, "attention_mask": MASK}
SHALLOW = LLAMA | {"num_hidden_layers": 1, "pad_token_id": 0}


def write_checkpoint(kind, config, folder):
    reference = randomised(kind.from_config(AutoConfig.for_model(**copy.deepcopy(config))))
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize(
    ("config", "arrays"), [(QWEN3_MOE, ARRAYS), (CONFIGS["qwen3_vl"], prompts([2, (2, 4), 3]))]
)
def test_a_bare_model_gives_the_same_hidden_states(config, arrays, tmp_path):
    expected = write_checkpoint(AutoModel, config, tmp_path)(**as_torch(arrays)).last_hidden_state
    model, real = brojax.load(tmp_path), arrays["attention_mask"] == 1
    states = jax.jit(lambda model, batch: model(**batch))(model, model.prepare(**arrays))
    assert_close(np.asarray(states)[real], expected.detach().numpy()[real])
    assert_saves_what_it_loaded(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (AutoModel, QWEN3_NEXT),
        (AutoModel, CONFIGS["qwen2_5_vl"]),
        (AutoModelForSequenceClassification, QWEN3_NEXT),
        (AutoModelForSequenceClassification, CONFIGS["qwen3_5"]),
    ],
)
def test_other_families_keep_their_layouts_under_each_head(kind, config, tmp_path):
    write_checkpoint(kind, config, tmp_path)
    assert_saves_what_it_loaded(brojax.load(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({"num_labels": 3}, np.array([2, -100, 0])),
        ({}, np.array([[1, 0], [0.3, 1], [0, 0]], np.float32)),
        ({"num_labels": 1}, np.array([0.5, -2, 3], np.float32)),
    ],
)
def test_a_classifier_gives_the_same_logits_loss_and_gradients(changes, labels, tmp_path):
    reference = write_checkpoint(AutoModelForSequenceClassification, SHALLOW | changes, tmp_path)
    expected = reference(**as_torch(ARRAYS | {"labels": labels}))
    expected.loss.backward()

    @jax.jit
    def run(model, batch):
        return model(**batch), jax.value_and_grad(lambda model: model.loss(**batch))(model)

    model = brojax.load(tmp_path)
    logits, (loss, gradients) = run(model, model.prepare(**ARRAYS, labels=labels, pad_to=12))
    assert_close(logits, expected.logits.detach().numpy(), 1e-5)
    assert_close(loss, expected.loss.item(), 1e-5)
    assert_saves_what_it_loaded(model, tmp_path)
    assert_same_gradients(gradients, reference, tmp_path)
