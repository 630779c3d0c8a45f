"""What `save` does with a model that was altered, and with a folder that is not empty."""

import copy
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from tests.support import assert_close
from tests.tiny import CHAT_TEMPLATE as TEMPLATE
from tests.tiny import LLAMA, tiny_model, write_chat_checkpoint


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ones(*shape):
    return nnx.Param(np.ones(shape, "f4"))


def linear(*sizes, kind=brojax.nn.Linear, **options):
    layer = nnx.eval_shape(lambda: kind(*sizes, **options, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), layer)


def enlarge(model):
    model.model.embed_tokens.embedding = ones(100, 32)


def enlarge_both(model):
    enlarge(model)
    model.lm_head = linear(32, 100, use_bias=False)


@pytest.mark.parametrize(
    ("tied", "alter", "stated"),
    [
        (True, enlarge, {"vocab_size": 100}),
        (False, enlarge_both, {"vocab_size": 100}),
        (True, enlarge_both, {"vocab_size": 100, "tie_word_embeddings": False}),
        (False, lambda model: setattr(model, "lm_head", None), {"tie_word_embeddings": True}),
    ],
)
def test_the_config_follows_the_embedding_and_the_head(tmp_path, tied, alter, stated):
    brojax.save(tiny_model(tie_word_embeddings=tied), tmp_path)
    before = json.loads((tmp_path / "config.json").read_text())
    alter(model := brojax.load(tmp_path))
    brojax.save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == before | stated
    assert_close(jax.tree.leaves(brojax.load(tmp_path)), model, 0)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (enlarge, r"lm_head.weight .* has shape \[96, 32\]"),
        (lambda m: setattr(m, "score", linear(32, 2)), "holds score.bias, score.weight"),
        (lambda m: setattr(m, "lm_head", linear(32, 96)), "holds lm_head.bias"),
        (lambda m: setattr(m, "lm_head", linear(32, 96, kind=nnx.Linear)), "holds lm_head.bias"),
        (lambda m: setattr(m, "gains", nnx.data({"a": ones(2)})), "holds gains.a"),
        (lambda m: m.model.layers.pop(), "lacks model.layers.1"),
        (lambda m: setattr(m.model.layers[0].mlp.up_proj, "kernel", ones(32, 40)), "has shape"),
    ],
)
def test_weights_that_load_would_refuse_are_not_saved(tmp_path, alter, message):
    alter(model := tiny_model(tie_word_embeddings=False))
    with pytest.raises(ValueError, match=f"{message}.* with save_weights"):
        brojax.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_chat_checkpoint(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


@pytest.mark.parametrize(
    "names",
    [
        ["config.json"],
        ["tokenizer.json"],
        ["model.safetensors"],
        ["config.json", "model.safetensors"],
    ],
)
def test_files_that_are_no_models_are_not_overwritten(source, tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match=f"{names[0]} would be lost"):
        brojax.save(brojax.load(source), tmp_path)
    assert contents(tmp_path) == dict.fromkeys(names, b'{"mine": 1}')


def test_replacing_another_model_spares_files_with_similar_names(
    source, tmp_path, tmp_path_factory
):
    brojax.save(tiny_model(LLAMA), tmp_path)
    mine = ["tokenizer_notes.json", "my_processor_config.json", "chat_template.jinja.old"]
    for name in [*mine, "generation_config.json"]:
        (tmp_path / name).write_text("{}")
    shutil.copytree(source, other := tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    (other / mine[0]).write_text("[]")
    brojax.save(brojax.load(other), tmp_path)
    assert contents(tmp_path) == contents(source) | dict.fromkeys(mine, b"{}")


@pytest.fixture(scope="module")
def published(source, tmp_path_factory):
    """Its tokenizer.json is not laid out as transformers writes it, and its stop id is wrong."""
    folder = shutil.copytree(source, tmp_path_factory.mktemp("published"), dirs_exist_ok=True)
    for name, changes in {"tokenizer.json": {}, "config.json": {"eos_token_id": 0}}.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def taught(folder):
    model, processor = brojax.load(folder), brojax.load_processor(folder)
    brojax.load_dataset([{"text": "Rowan"}], processor, model, seq_len=8, batch_size=1)
    return model, processor


def save_adapter(model, folder):
    brojax.add_lora(model := nnx.clone(model), rank=1, rngs=nnx.Rngs(0), targets="q_proj")
    brojax.save_lora(model, folder)


@pytest.mark.parametrize("save", [brojax.save, save_adapter])
def test_the_models_tokenizer_may_be_saved_first(published, tmp_path, save):
    model, processor = taught(published)
    processor.tokenizer.save_pretrained(tmp_path)
    before = contents(tmp_path)
    save(model, tmp_path)
    assert contents(tmp_path).items() > before.items()
    assert json.loads(contents(tmp_path)["generation_config.json"])["eos_token_id"] == [0, 2]
    processor.tokenizer.save_pretrained(tmp_path)
    save(model, tmp_path)
    assert brojax.load_processor(published, adapter=tmp_path).tokenizer.chat_template == TEMPLATE


def test_a_tokenizer_saved_first_stays_unless_the_model_learnt_another(published, tmp_path):
    tokenizer = brojax.load_processor(published).tokenizer
    tokenizer.chat_template = "mine"
    tokenizer.save_pretrained(tmp_path)
    before, (grown, processor) = contents(tmp_path), taught(published)
    processor.tokenizer.chat_template = "mine"
    processor.tokenizer.add_tokens(["<oak>"])
    for model in (taught(published)[0], grown):
        with pytest.raises(FileExistsError, match="would be lost"):
            brojax.save(model, tmp_path)
    assert contents(tmp_path) == before
    brojax.save(brojax.load(published), tmp_path)
    assert brojax.load_processor(tmp_path).tokenizer.chat_template == "mine"


def test_an_adapter_may_join_its_model_in_one_folder(published, tmp_path):
    shutil.copytree(published, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text("{}")
    before = contents(tmp_path)
    save_adapter(taught(tmp_path)[0], tmp_path)
    assert contents(tmp_path).items() > before.items()


def test_a_merged_model_beside_its_adapter_is_saved_with_a_warning(source, tmp_path):
    save_adapter(model := brojax.load(source), tmp_path)
    with pytest.warns(UserWarning, match="counts twice"):
        brojax.save(model, tmp_path)
    assert contents(tmp_path).items() > contents(source).items()


def test_the_models_config_does_not_make_a_tokenizer_its_own(source, tmp_path):
    shutil.copy(source / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"tokenizer\.json would be lost"):
        brojax.save(brojax.load(source), tmp_path)


def test_an_earlier_adapters_template_does_not_outlive_it(source, tmp_path):
    for template in ("old" + TEMPLATE, TEMPLATE):
        model, processor = taught(source)
        processor.tokenizer.chat_template = template
        save_adapter(model, tmp_path)
        assert brojax.load_processor(source, adapter=tmp_path).tokenizer.chat_template == template


def test_a_taught_model_and_its_copies_have_one_structure(published, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: published)
    model, _ = taught("someone/model")
    brojax.save(model, tmp_path)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (*copies, brojax.load(published), brojax.load(tmp_path)):
        assert jax.tree.all(jax.tree.map(np.array_equal, model, other))
    (tmp_path / "chat_template.jinja").write_text("another")  # Or `jit` would mix the two up.
    assert jax.tree.structure(brojax.load(tmp_path)) != jax.tree.structure(model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_beyond_float16_is_refused_and_nothing_is_lost(tmp_path, dtype):
    model = tiny_model(num_hidden_layers=1, dtype=dtype)
    model.model.norm.scale[3] = -65536
    brojax.save(model, tmp_path)
    before, message = contents(tmp_path), r"model.norm.weight holds -6.55e\+04, and float16"
    with pytest.raises(ValueError, match=message):
        brojax.save(model, tmp_path, dtype="float16")
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match=message):
        brojax.load(tmp_path, dtype="float16")
    brojax.save_weights(model, tmp_path / "own")
    with pytest.raises(ValueError, match=message.replace("weight", "scale")):
        brojax.load_weights(tiny_model(num_hidden_layers=1, dtype="float16"), tmp_path / "own")
    model.model.norm.scale[3] = 65280
    brojax.save(model, tmp_path, dtype="float16")
    assert brojax.load(tmp_path).model.norm.scale[3] == 65280


def test_a_merge_beyond_float16_is_refused():
    model = nnx.Dict(layer=linear(2, 2, param_dtype="float16"))
    brojax.add_lora(model, rank=1, rngs=nnx.Rngs(0))
    model.layer.lora_a[...], model.layer.lora_b[...] = (
        np.full((2, 1), 300.0),
        np.full((1, 2), 300.0),
    )
    with pytest.raises(ValueError, match="layer overflows float16"):
        brojax.merge_lora(model)
    assert (model.layer.base.kernel[...] == 1).all()


def test_a_processor_is_written_as_it_is_now(source, tmp_path):
    model, processor = brojax.load(source), brojax.load_processor(source)
    brojax.save(model, tmp_path, processor=processor)
    assert contents(tmp_path) == contents(source)
    processor.tokenizer.chat_template = "{{ messages[0].content }}<|im_end|>"
    brojax.save(model, tmp_path, processor=processor)
    template = brojax.load_processor(tmp_path).tokenizer.chat_template
    assert template == processor.tokenizer.chat_template


def test_no_file_of_an_earlier_tokenizer_stays_to_override_the_new_one(source, tmp_path):
    model, processor = brojax.load(source), brojax.load_processor(source)
    processor.tokenizer.chat_template = {"default": "old", "tool_use": "older"}
    brojax.save(model, tmp_path, processor=processor)
    assert brojax.load_processor(tmp_path).tokenizer.chat_template["tool_use"] == "older"
    processor.tokenizer.chat_template = "new"
    brojax.save(model, tmp_path, processor=processor)
    assert brojax.load_processor(tmp_path).tokenizer.chat_template == "new"
