import json

import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from brojax.cli import main
from tests.support import assert_close, relative_error
from tests.tiny import tiny_model, token_ids, write_chat_checkpoint

IDS = token_ids(2, 12)
logits_of = jax.jit(lambda model: model(IDS))


def small_model(**changes):
    return tiny_model(num_hidden_layers=1, attention_bias=True, **changes)


def rounded(path, weight):
    if "_proj" not in jax.tree_util.keystr(path) or weight.ndim == 1:
        return weight
    step = np.abs(np.asarray(weight)).max(0) / 127
    return np.round(np.asarray(weight) / step) * step


def test_a_quantized_model_computes_with_rounded_weights():
    model = small_model(tie_word_embeddings=False)
    expected, exact = logits_of(jax.tree.map_with_path(rounded, model)), logits_of(model)
    brojax.quantize(model)
    brojax.quantize(model)  # A second call changes nothing.
    assert sum(x.dtype == np.int8 for x in jax.tree.leaves(model)) == 7
    assert_close(logits_of(model), expected)
    assert 1e-3 < relative_error(logits_of(model), exact) < 0.05


def test_adapters_train_on_a_frozen_int8_base_and_load_on_the_float_one(tmp_path):
    model, original = small_model(), small_model()
    brojax.quantize(model)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    base = nnx.Not(nnx.LoRAParam)
    before = jax.device_get(nnx.state(model, base))
    batch = model.prepare(input_ids=IDS, labels=IDS)
    records = brojax.train(
        model, [batch], optimizer=brojax.optim.adam(0.03), steps=8, progress=False
    )
    assert records[-1]["loss"] < 0.9 * records[0]["loss"]
    assert_close(nnx.state(model, base), before, 0)

    brojax.save_lora(model, tmp_path)
    brojax.load_lora(original, tmp_path)
    assert_close(logits_of(original), logits_of(model), 0.05)
    with pytest.raises(ValueError, match="is int8; load the adapters into the float model"):
        brojax.merge_lora(model)
    with pytest.raises(ValueError, match="has an adapter; merge it"):
        brojax.quantize(original)


def test_int8_weights_go_to_a_weights_file_and_not_to_a_folder(tmp_path):
    model, other = small_model(), small_model(seed=1)
    for each in (model, other):
        brojax.quantize(each, targets="mlp")
    with pytest.raises(ValueError, match="has int8 layers"):
        brojax.save(model, tmp_path)
    brojax.save_weights(model, tmp_path / "int8.safetensors")
    brojax.load_weights(other, tmp_path / "int8.safetensors")
    assert_close(other, model, 0)


def test_the_commands_take_int8(tmp_path, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--int8"])
        return stop.value.code

    folder, out = write_chat_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "out"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "Some text to learn."}))
    calls, int8_linear = [], brojax.ops.int8_linear
    monkeypatch.setattr(brojax.ops, "int8_linear", lambda *a: calls.append(a) or int8_linear(*a))
    assert run("generate", folder, "Hi", "--max-new-tokens", 1) == 0
    assert calls

    finetune = ["finetune", folder, tmp_path / "rows.jsonl", "--out", out, "--seq-len", 32]
    assert "--int8 needs --lora-rank" in run(*finetune)
    calls.clear()
    assert run(*finetune, "--lora-rank", 2, "--lr", 0.01) == 0
    assert calls
    expected = brojax.load(folder)
    brojax.load_lora(expected, out / "adapter")
    brojax.merge_lora(expected)
    assert_close(jax.tree.leaves(brojax.load(out)), expected, 1e-6)
