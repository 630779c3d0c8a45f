"""What a model from outside the package gets."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import brojax
from brojax import models, nn
from brojax.models import _registry
from brojax.training._step import Learner
from tests.cli.finetuning import command, records
from tests.models.ported import EXAMPLE, GPT2, TINY_GPT2
from tests.support import assert_close, saved_shapes
from tests.tiny import LLAMA, tiny_model, token_ids, write_byte_tokenizer
from tests.training.changes import nudge
from tests.training.toy import arrays, assert_same_bits, randomise_adapters

IDS = token_ids(2, 36)
logits_of = jax.jit(lambda model, ids=IDS: model(ids))


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    brojax.save(tiny_model(TINY_GPT2), folder := tmp_path_factory.mktemp("gpt2"))
    write_byte_tokenizer(folder)
    return folder


class Regressor(models.Pretrained):
    @dataclasses.dataclass(frozen=True)
    class Config:
        inputs: int
        rate: float = 0.5

    renames = ({"out": "regression"},)
    unused_tensors = ("pooler.*",)

    def __init__(self, config, **options):
        self.config, self.out = config, nn.Linear(config.inputs, 1, **options)
        self.dropout = nnx.Dropout(config.rate, rngs=options["rngs"])

    def loss(self, x):
        return (self.out(self.dropout(x)) ** 2).mean()


def built(**config):
    return brojax.from_config({"model_type": "mine", "inputs": 3} | config, rngs=nnx.Rngs(0))


def test_the_example_is_under_100_lines():
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 100


@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_a_checkpoint_is_saved_as_it_was_found(folder, tmp_path, prefix):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace("transformer.", prefix): x for name, x in tensors.items()}
    tensors[f"{prefix}h.0.attn.bias"] = np.tri(40, dtype="f4")[None, None]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(TINY_GPT2))
    model = brojax.load(tmp_path)
    fused = tensors[f"{prefix}h.1.attn.c_attn.weight"]
    np.testing.assert_array_equal(model.h[1].attn.k_proj.kernel[...], fused[:, 16:32])
    brojax.save(model, tmp_path / "again")
    assert_same_bits(load_file(tmp_path / "again" / "model.safetensors"), tensors)


def test_a_padded_batch_generates_the_likeliest_tokens_of_each_prompt(folder):
    model, mask = brojax.load(folder), np.arange(34) >= np.array([[0], [29]])
    batch = model.prepare(input_ids=IDS[:, :34], attention_mask=mask)
    new_ids = np.asarray(brojax.generate(model, batch, max_new_tokens=2, stop_ids=()))
    whole = np.zeros_like(IDS)
    whole[0], whole[1, :7] = [*IDS[0, :34], *new_ids[0]], [*IDS[1, 29:34], *new_ids[1]]
    likeliest = np.asarray(logits_of(model, whole)).argmax(-1)
    np.testing.assert_array_equal(new_ids, [likeliest[0, 33:35], likeliest[1, 4:6]])
    with pytest.raises(ValueError, match="context of 40 tokens"):
        brojax.generate(model, batch, max_new_tokens=7)


def test_packed_and_left_padded_documents_stand_alone(folder):
    model, rows = brojax.load(folder), [{"text": "Seventeen letters"}, {"text": "And ten more"}]
    processor = brojax.load_processor(folder)
    (batch,) = brojax.load_dataset(rows, processor, model, seq_len=36, batch_size=2)
    second = batch["segment_ids"][0] == 1
    ids, length = batch["input_ids"][0, second], second.sum()
    expected = logits_of(model, np.resize(ids, IDS.shape))[0, :length]
    batch["input_ids"][1, -length:], batch["attention_mask"][1, -length:] = ids, 1
    logits = jax.jit(lambda model: model(**batch))(model)
    assert_close([logits[0, second], logits[1, -length:]], [expected, expected])


def test_the_loss_counts_the_bias_of_a_head():
    model = tiny_model(TINY_GPT2, tie_word_embeddings=False, n_layer=1)
    model.lm_head.bias = nnx.data(nnx.Param(np.linspace(-3, 3, 260, dtype="f4")))
    logits, loss = jax.jit(lambda model: (model(IDS), model.loss(IDS, labels=IDS)))(model)
    logits = np.float64(logits)[:, :-1]
    picked = np.take_along_axis(logits, IDS[:, 1:, None], -1)[..., 0]
    assert_close(loss, np.mean(np.log(np.exp(logits).sum(-1)) - picked))


def test_its_blocks_are_rematerialised_and_its_weights_split(folder):
    def kept(remat):
        options = {"loss_fn": None, "trainable": nnx.Param, "mesh": None, "clip_norm": None}
        learner = Learner(brojax.load(folder), brojax.optim.sgd(1), **options, remat=remat)
        weights = {name: weight[...] for name, weight in learner.trained.items()}
        batch = {"input_ids": IDS, "labels": IDS}
        return saved_shapes(lambda w: learner._terms(w, batch)[0].total, weights)

    hidden = (*IDS.shape, 64)
    assert hidden in kept(remat=False)
    assert hidden not in kept(remat=True)
    split = brojax.load(folder, mesh=jax.make_mesh((2,), ("fsdp",)))
    assert_same_bits(arrays(split), arrays(brojax.load(folder)))


@pytest.mark.parametrize("targets", [None, "v_proj"])
def test_adapters_of_fused_layers_come_back_as_they_were(folder, tmp_path, targets):
    model, again = brojax.load(folder), brojax.load(folder)
    brojax.add_lora(model, rank=2, alpha=3, rngs=nnx.Rngs(0), targets=targets)
    nudge(model.h[0].attn.k_proj, "bias")
    brojax.save_lora(randomise_adapters(model), tmp_path)
    name = "base_model.model.transformer.h.0.attn.c_attn.lora_B.weight"
    assert load_file(tmp_path / "adapter_model.safetensors")[name].shape == (
        48,
        2 if targets else 6,
    )
    brojax.load_lora(again, tmp_path)
    assert_same_bits(arrays(again), arrays(model))
    assert again.h[1].attn.v_proj.alpha == 3


def test_a_layer_that_the_checkpoint_cuts_up_is_refused_to_peft(tmp_path):
    class Cut(Regressor):
        renames = ({"out": brojax.StoredAs(shape=(3,)), "out.bias": "out.bias"},)

    brojax.register("mine", Cut)
    brojax.add_lora(model := built(), rank=1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="PEFT's format has no place for the adapter of out"):
        brojax.save_lora(model, tmp_path)


def test_int8_is_near_the_float_model(folder):
    expected = logits_of(model := brojax.load(folder))
    brojax.quantize(model)
    assert model.h[0].attn.q_proj.int8_kernel.dtype == np.int8
    assert_close(logits_of(model), expected, 0.02)


def test_the_commands_tune_it_on_a_mesh_and_generate(folder, tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "<b>"}\n' * 9)
    options = "--steps 8 --lr 0.02 --lora-rank 2 --add-token <b> --mesh fsdp=2 --remat"
    out = tmp_path / "out"
    assert command("finetune", folder, rows, "--out", out, *options.split()) is None
    assert records(out)[-1]["loss"] < records(out)[0]["loss"] - 0.5
    adapted = brojax.load(folder)
    brojax.load_lora(adapted, out / "adapter")
    assert_close(logits_of(brojax.load(out)), logits_of(adapted))
    capsys.readouterr()
    assert command("generate", out, "a", "--max-new-tokens", "2") is None
    assert capsys.readouterr().out.endswith("\n")


def test_a_model_that_reads_no_text_is_loaded_trained_and_saved(tmp_path):
    class Scaler:
        def __init__(self, folder):
            self.settings = (folder / "preprocessor_config.json").read_text()

        def save_pretrained(self, folder):
            (folder / "preprocessor_config.json").write_text(self.settings)

    brojax.register("mine", Regressor, processor=Scaler)
    brojax.save(built(), tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors") | {"pooler.w": np.ones(2, "f4")}
    save_file(tensors, file)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    model, processor = brojax.load(tmp_path), brojax.load_processor(tmp_path)
    data = [{"x": np.ones((8, 3), "f4")}]
    brojax.train(model, data, optimizer=brojax.optim.sgd(0.1), steps=1, progress=False)
    processor.settings = '{"scale": 2}'
    brojax.save(model, out := tmp_path / "out", processor=processor)
    saved = load_file(out / "model.safetensors")
    assert saved.keys() == {"regression.weight", "regression.bias", "pooler.w"}
    assert (saved["regression.weight"] != tensors["regression.weight"]).all()
    assert brojax.load_processor(out).settings == '{"scale": 2}'
    assert "no recipe" in command("finetune", out, file, "--dry-run")


def test_a_loaded_model_drops_nothing_out_and_keeps_its_64_bit_tables(tmp_path):
    brojax.register("mine", Regressor)
    brojax.save(model := built(), tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors") | {"position_ids": np.arange(3)}
    save_file(tensors, file)
    loaded, x = brojax.load(tmp_path), np.ones((8, 3), "f4")
    assert_close(loaded.loss(x), (model.out(x) ** 2).mean())
    brojax.save(loaded, out := tmp_path / "out")
    assert load_file(out / file.name)["position_ids"].dtype == np.int64


@pytest.mark.parametrize("entry", [{"unused_tensors": "pooler.*"}, {"renames": {"out": "fc"}}])
def test_an_entry_outside_a_tuple_is_refused(entry):
    brojax.register("mine", type("Slip", (Regressor,), entry))
    with pytest.raises(TypeError, match=r"Slip\.\w+ needs to be a tuple"):
        built()


def test_a_model_that_was_built_directly_is_saved_with_its_config(tmp_path):
    brojax.register("mine", Regressor)
    brojax.save(Regressor(Regressor.Config(4), rngs=nnx.Rngs(0)), tmp_path)
    assert brojax.load(tmp_path).config == Regressor.Config(4)


def test_train_takes_a_loss_that_was_overridden():
    class Constant(GPT2):
        def loss(self, **batch):
            return 7 + 0 * self.ln_f.scale[...].sum()

    brojax.register("gpt2", Constant)
    model, data = tiny_model(TINY_GPT2, n_layer=0), [{"input_ids": IDS, "labels": IDS}]
    (record,) = brojax.train(model, data, optimizer=brojax.optim.sgd(1), steps=1, progress=False)
    assert record["loss"] == 7


def test_the_latest_class_serves_unless_one_names_the_architecture():
    with pytest.raises(ValueError, match=r'model_type is "mine".*brojax\.register'):
        built()
    again, special = (type(name, (Regressor,), {}) for name in ("Again", "Special"))
    brojax.register("mine", special, architecture="Special")
    with pytest.raises(
        ValueError, match="architectures is missing, and brojax needs one of Special"
    ):
        built()
    for model_type, cls in ("mine", Regressor), ("mine", again), ("llama", again):
        brojax.register(model_type, cls)
    assert type(built(architectures=["Other"])) is type(built(**LLAMA)) is again
    assert type(built(architectures=["Special"])) is special
    with pytest.raises(TypeError, match=r"subclass of brojax\.models\.Pretrained"):
        brojax.register("mine", nnx.Linear)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_embd": "16"}, 'n_embd is "16", and brojax needs an integer'),
        ({"n_head": None}, "n_head is null"),
        ({"n_inner": 1.5}, "n_inner is 1.5"),
        ({"activation_function": "relu"}, 'is "relu", and brojax needs "gelu_new"'),
    ],
)
def test_a_config_is_held_to_its_annotations(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tiny_model(TINY_GPT2 | change)


def test_an_array_outside_a_variable_is_refused(tmp_path):
    class WithTable(Regressor):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            self.table = jax.numpy.arange(3)

    brojax.register("mine", WithTable)
    brojax.save(built(), tmp_path)
    with pytest.raises(TypeError, match="holds the array table outside a variable"):
        brojax.load(tmp_path)


def test_a_head_that_ignores_the_config_is_refused():
    class AlwaysTied(GPT2):
        def __init__(self, config, **options):
            super().__init__(dataclasses.replace(config, tie_word_embeddings=True), **options)
            self.config = config

    brojax.register("gpt2", AlwaysTied)
    with pytest.raises(TypeError, match=r"needs to set self\.lm_head"):
        tiny_model(TINY_GPT2, tie_word_embeddings=False)


@pytest.mark.slow
def test_an_installed_package_offers_a_model_and_no_family_is_imported(folder, tmp_path):
    (tmp_path / "port.py").write_text(EXAMPLE.read_text(encoding="utf-8"))
    (info := tmp_path / "port-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: port\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[brojax.models]\ngpt2 = port\nother = absent\n")
    code = f"import sys, brojax; brojax.load({str(folder)!r}); brojax.train; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "port" in done.stdout.split(), done.stderr
    assert not re.search(r"brojax\.(vision|models\.[a-z])", done.stdout)
