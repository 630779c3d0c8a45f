import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import brojax
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids

CLASSIFIER = {"architectures": ["LlamaForSequenceClassification"], "num_hidden_layers": 1}
IDS = token_ids(2, 6)


def test_an_embedding_model_that_calls_itself_causal_loads_bare_and_stays_so(tmp_path):
    causal = tiny_model(architectures=["LlamaForCausalLM"], tie_word_embeddings=False)
    brojax.save(causal, tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("model."): tensor for name, tensor in load_file(file).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, file)

    model = brojax.load(tmp_path)
    assert_close(jax.tree.leaves(model), jax.tree.leaves(causal.model), 0)
    brojax.save(model, tmp_path / "again")
    np.testing.assert_equal(load_file(tmp_path / "again" / file.name), tensors)
    with pytest.raises(TypeError, match="generate"):
        brojax.generate(model, {"input_ids": IDS}, max_new_tokens=1)
    with pytest.raises(TypeError, match="has no head"):
        model.loss(IDS, labels=IDS)


def test_a_head_for_each_token_is_not_taken_for_a_classifier(tmp_path):
    brojax.save(tiny_model(**CLASSIFIER), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["LlamaForTokenClassification"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"score\.weight"):
        brojax.load(tmp_path)


def test_a_classifier_learns_its_labels_with_lora():
    model = tiny_model(**CLASSIFIER, num_labels=3)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets="score")
    batch = model.prepare(input_ids=IDS, labels=[2, 0])
    loss = jax.jit(lambda model: model.loss(**batch))
    before = loss(model)
    brojax.train(model, [batch] * 12, optimizer=optax.adam(0.1), steps=12)
    assert loss(model) < before / 4


@pytest.mark.parametrize(
    ("changes", "arrays", "message"),
    [
        ({}, {"labels": [0, 2]}, r"labels holds 2; it needs -100 or classes in \[0, 2\)"),
        ({}, {"labels": IDS}, r"labels has shape \[2, 6\]; it needs \[2\] for single_label"),
        ({}, {"labels": [0.0, 1.0]}, r"\[2, 2\] for multi_label.*float64 labels mean by default"),
        ({}, {"labels": [[0.0, 2.0], [0.0, 1.0]]}, "numbers from 0 to 1"),
        ({}, {"labels": ["yes", "no"]}, "it needs numbers"),
        ({}, {"segment_ids": IDS}, "one sequence in each row"),
        ({"num_labels": 1}, {"labels": [0.5, np.nan]}, "finite numbers"),
        ({"problem_type": "single_label_classification"}, {"labels": [0.5, 1]}, "labels is float"),
        ({"problem_type": "ranking"}, {}, 'problem_type is "ranking"'),
        ({"num_labels": 3, "id2label": {"0": "no", "1": "yes"}}, {}, "entries in id2label, 2"),
    ],
)
def test_a_classifier_names_a_bad_label_or_setting(changes, arrays, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny_model(**CLASSIFIER, **changes).prepare(input_ids=IDS, **arrays)
