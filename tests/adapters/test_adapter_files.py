"""Weights beside the adapters, and the adapter's folder."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import brojax
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids
from tests.training.changes import nudge
from tests.training.toy import Net, arrays, assert_same_bits, batch, randomise_adapters

IDS = token_ids(2, 8)
CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
EMBEDDING = "model.embed_tokens.embedding"
logits_and_loss = jax.jit(lambda model: (model(IDS), model.loss(IDS, labels=IDS)))


def decoder(**changes):
    return tiny_model(num_hidden_layers=1, **changes)


def adapted(model, targets=None):
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets=targets)
    return randomise_adapters(model)


def loaded(model, folder):
    brojax.load_lora(model, folder)
    return model


def whole_weights(folder):
    return {
        name.removeprefix(PREFIX) for name in load_file(folder / WEIGHTS) if "lora_" not in name
    }


def weights_that_train(model, trainable=nnx.Param):
    """Those that the optimiser is given, other than adapters."""

    def report(weights):
        raise LookupError({name for name in weights if "lora_" not in name})

    optimizer = brojax.optim.sgd(0.1)._replace(init=report)
    with pytest.raises(LookupError) as seen:
        brojax.train(model, [{"input_ids": IDS}], optimizer=optimizer, steps=1, trainable=trainable)
    return seen.value.args[0]


def test_an_embedding_that_trainable_names_trains_and_is_saved(tmp_path):
    model, both = (
        adapted(decoder(dtype="bfloat16")),
        (nnx.LoRAParam, nnx.PathContains("embed_tokens")),
    )
    before, data = arrays(model), [{"input_ids": IDS, "labels": IDS}]
    options = {"optimizer": brojax.optim.adam(0.01), "steps": 2, "progress": False}
    brojax.train(model, data, trainable=nnx.Any(*both), **options)
    moved = {name for name, value in arrays(model).items() if (value != before[name]).any()}
    assert moved == {name for name in before if "lora_" in name} | {EMBEDDING}

    brojax.save_lora(model, tmp_path)
    config = json.loads((tmp_path / CONFIG).read_text())
    assert config["modules_to_save"] == ["lm_head", "model.embed_tokens"]
    assert whole_weights(tmp_path) == {"lm_head.weight", "model.embed_tokens.weight"}
    again = loaded(decoder(dtype="bfloat16"), tmp_path)
    assert again.lm_head is None
    assert_same_bits(arrays(again), arrays(model))
    assert weights_that_train(again) == {EMBEDDING}


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        (nnx.Param, set()),
        (nnx.Not(nnx.PathContains("mlp")), set()),
        (nnx.PathContains("model"), set()),
        (nnx.Any(nnx.PathContains("layers"), nnx.PathContains("lm_head")), {"lm_head.kernel"}),
        (lambda path, weight: "norm" in path or path[-1] == "lora_a", {"model.norm.scale"}),
        (lambda path, weight: weight.shape == (96, 32), {EMBEDDING}),
    ],
)
def test_only_a_filter_that_names_a_frozen_weight_trains_it(trainable, expected):
    assert weights_that_train(adapted(decoder(tie_word_embeddings=False)), trainable) == expected


def test_a_part_without_adapters_and_batch_statistics_are_saved(tmp_path):
    class Two(nnx.Module):
        def __init__(self):
            self.inner, self.last = Net(dropout=0), nnx.Linear(4, 1, rngs=nnx.Rngs(0))

        def loss(self, x, y):
            return self.inner.loss(x, y - self.last(x)[:, 0])

    model = Two()
    adapted(model.inner, "first")
    brojax.train(model, batch, optimizer=brojax.optim.sgd(0.1), steps=2, progress=False)
    brojax.save_lora(model, tmp_path)
    assert "inner.last.kernel" not in whole_weights(tmp_path)
    assert_same_bits(arrays(loaded(Two(), tmp_path)), arrays(model))


@pytest.mark.parametrize("int8", [False, True])
def test_a_weight_is_saved_however_it_changed_and_no_other_is(tmp_path, int8):
    def base():
        model = decoder(attention_bias=True)
        if int8:
            brojax.quantize(model)
        return model

    model = adapted(base(), "q_proj")
    brojax.save_lora(model, tmp_path)
    assert not whole_weights(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {CONFIG, WEIGHTS}

    attention, scale = model.model.layers[0].self_attn, model.model.norm.scale
    attention.q_proj.base.bias[0] += 1
    attention.k_proj.bias[0] += 1
    bits = np.array(scale[...]).view("i4")
    bits[:2] += 1, -1
    scale.set_value(bits.view("f4"))
    brojax.save_lora(model, tmp_path)
    names = ["q_proj.base_layer.bias", "k_proj.bias", *([] if int8 else ["k_proj.weight"])]
    expected = {f"model.layers.0.self_attn.{name}" for name in names} | {"model.norm.weight"}
    assert whole_weights(tmp_path) == expected
    assert_same_bits(arrays(loaded(base(), tmp_path)), arrays(model))


def test_a_whole_layer_replaces_an_int8_one(tmp_path):
    model, other = nudge(adapted(decoder(), "q_proj"), "up_proj"), decoder()
    brojax.save_lora(model, tmp_path)
    brojax.quantize(other, targets="up_proj")
    assert_same_bits(arrays(loaded(other, tmp_path)), arrays(model))


def test_adapters_on_a_tied_embedding_and_head_are_apart(tmp_path):
    model, table = adapted(decoder(), ["embed_tokens", "lm_head"]), arrays(decoder())[EMBEDDING]
    held, expected = arrays(model), logits_and_loss(model)
    brojax.save_lora(model, tmp_path / "adapter")
    assert not whole_weights(tmp_path / "adapter")
    assert_same_bits(arrays(loaded(decoder(), tmp_path / "adapter")), held)

    brojax.merge_lora(model)
    brojax.save(model, tmp_path / "merged")
    merged = brojax.load(tmp_path / "merged")
    assert not merged.config.tie_word_embeddings
    assert_close(logits_and_loss(merged), expected)
    for name, start in ((EMBEDDING, table), ("lm_head.kernel", table.T)):
        layer = name.rpartition(".")[0]
        assert_close(
            arrays(merged)[name], start + held[f"{layer}.lora_a"] @ held[f"{layer}.lora_b"]
        )


def test_an_adapter_that_serves_a_tied_head_too_is_saved_for_both(tmp_path):
    adapted((model := decoder()).model, "embed_tokens")
    brojax.save_lora(model, tmp_path)
    assert model.lm_head is None
    assert_close(logits_and_loss(loaded(decoder(), tmp_path)), logits_and_loss(model))


def test_flaxs_embedding_takes_an_adapter_for_both_its_uses():
    model = nnx.Dict(table=nnx.Embed(96, 8, rngs=nnx.Rngs(0)))
    table, query = np.array(model.table.embedding[...]), np.arange(8.0, dtype="f4")
    brojax.add_lora(model, rank=2, alpha=4, rngs=nnx.Rngs(0), targets="table")
    assert_close(model.table(IDS), table[IDS], 0)
    held = arrays(randomise_adapters(model))
    table += 2 * held["table.lora_a"] @ held["table.lora_b"]
    assert_close((model.table(IDS), model.table.attend(query)), (table[IDS], table @ query))


def test_an_adapter_does_not_inherit_the_weights_of_the_one_before(tmp_path):
    brojax.save_lora(nudge(adapted(decoder()), "norm"), tmp_path / "first")
    brojax.save_lora(adapted(decoder()), tmp_path / "second")
    model = loaded(loaded(decoder(), tmp_path / "first"), tmp_path / "first")
    with pytest.raises(ValueError, match=r"an earlier adapter replaced model\.norm\.weight"):
        brojax.load_lora(model, tmp_path / "second")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("lm_head.base_layer.weight", (99, 31), r"needs \[99, 32\]"),
        ("model.norm.weight", (31,), r"needs \[32\]"),
        ("score.weight", (2, 32), "score.weight, for which the model has no place"),
    ],
)
def test_a_whole_weight_that_does_not_fit_changes_nothing(tmp_path, name, shape, message):
    brojax.save_lora(adapted(decoder(), "lm_head"), tmp_path)
    tensors = load_file(tmp_path / WEIGHTS) | {PREFIX + name: np.ones(shape, "f4")}
    if name.startswith("lm_head"):
        tensors[f"{PREFIX}lm_head.lora_B.weight"] = np.ones((99, 2), "f4")
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        brojax.load_lora(model := decoder(), tmp_path)
    assert jax.tree.structure(model) == jax.tree.structure(decoder())


def test_an_adapter_loads_by_its_hub_id(tmp_path, monkeypatch):
    brojax.save_lora(model := adapted(decoder()), tmp_path / "remote")

    def download(hub_id, *, revision, allow_patterns, **options):
        assert (hub_id, revision) == ("someone/adapter", "v1")
        (snapshot := tmp_path / "0123abcd").mkdir()
        for pattern in allow_patterns:
            for file in (tmp_path / "remote").glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    brojax.load_lora(other := decoder(), "someone/adapter", revision="v1")
    assert_same_bits(arrays(other), arrays(model))


def test_a_pickled_adapter_is_refused(tmp_path):
    brojax.save_lora(adapted(Net()), tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never a pickle"):
        brojax.load_lora(Net(), tmp_path)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_saving_spares_a_file_that_is_no_adapters(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match=f"{name} would be lost"):
        brojax.save_lora(adapted(Net()), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


def test_a_remote_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {brojax.save_lora: adapted(Net()), brojax.save: decoder(), brojax.save_weights: Net()}
    for save, model in models.items():
        with pytest.raises(ValueError, match="gs://bucket/run looks remote"):
            save(model, "gs://bucket/run")
    assert not list(tmp_path.iterdir())
