import json

import jax
import numpy as np
import pytest

import brojax
from brojax.cli import main
from brojax.training import load_lora, merge_lora
from tests.models.qwen_vl.support import picture, write_vision_checkpoint
from tests.models.sam.tiny import tiny_sam, write_masks
from tests.support import assert_close
from tests.tiny import write_chat_checkpoint
from tests.training.toy import arrays, assert_same_bits


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    rows = [{"prompt": f"{n}?", "completion": "yes"} for n in range(40)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return write_chat_checkpoint(folder / "model", num_hidden_layers=1), folder / "rows.jsonl"


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    yield
    jax.config.update("jax_compilation_cache_dir", before)


def finetune(model, data, out, options=""):
    """The error's text, or None."""
    arguments = ["finetune", str(model), str(data), "--out", str(out)]
    arguments += [] if data.is_dir() else ["--seq-len", "64"]
    with pytest.raises(SystemExit) as stop:
        main([*arguments, "--lr", "0.01", "--steps", "10", *options.split()])
    return stop.value.code or None


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def changed(before, after):
    before, after = arrays(brojax.load(before)), arrays(brojax.load(after))
    return {name for name in before if not np.array_equal(before[name], after[name])}


def test_a_run_leaves_a_model_and_is_not_overwritten(inputs, tmp_path, capsys):
    out = tmp_path / "out"
    assert finetune(*inputs, out, "--warmup 3") is None
    assert "40 rows: " in capsys.readouterr().err
    first, *steps = records(out)
    assert steps[-1]["eval_loss"] < 0.7 * first["eval_loss"]
    rates = [step["learning_rate"] for step in steps]
    assert rates[:4] == pytest.approx([0.0025, 0.005, 0.0075, 0.01])
    assert rates[3:] == sorted(rates[3:], reverse=True)
    assert brojax.load_processor(out).tokenizer.chat_template
    trained = arrays(brojax.load(out))

    assert "holds a run, saved at step 10" in finetune(*inputs, out)
    assert "began with other data" in finetune(*inputs, out, "--resume --seed 1")
    assert "began with another model" in finetune(out, inputs[1], out, "--resume")
    (out / "model.safetensors").unlink()  # As if killed after the last checkpoint.
    assert finetune(*inputs, out, "--resume") is None
    assert_same_bits(arrays(brojax.load(out)), trained)


def test_lora_on_a_mesh_leaves_the_merged_model_and_its_adapter(inputs, tmp_path):
    out, options = tmp_path / "out", "--lora-rank 2 --mesh fsdp=2 --remat --eval-fraction 0"
    assert finetune(*inputs, out, options) is None
    assert records(out)[-1]["loss"] < records(out)[0]["loss"]
    base, merged = arrays(model := brojax.load(inputs[0])), arrays(brojax.load(out))
    load_lora(model, out / "adapter")
    merge_lora(model)
    assert_close(merged, arrays(model))
    assert changed(inputs[0], out) == {name for name in base if name.endswith("_proj.kernel")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "parts"), [("--freeze-vision", {"model"}), ("--lora-rank 2", {"model", "visual"})]
)
def test_conversations_with_images_train_beside_text(tmp_path, options, parts):
    folder, out = write_vision_checkpoint(tmp_path / "model"), tmp_path / "out"
    picture(240, 160).save(tmp_path / "a.png")
    rows = [{"prompt": "What?", "completion": "A", "image": "a.png"}, {"text": "Words"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert finetune(folder, tmp_path / "rows.json", out, f"{options} --max-pixels 96") is None
    assert records(out)[-1]["loss"] < records(out)[0]["loss"]
    assert {name.split(".")[0] for name in changed(folder, out)} - {"lm_head"} == parts


@pytest.mark.slow
def test_sam_trains_adapters_in_its_encoder(tmp_path):
    brojax.save(tiny_sam(), tmp_path / "model")
    paths = tmp_path / "model", write_masks(tmp_path / "data"), tmp_path / "out"
    assert finetune(*paths, "--lora-rank 2 --eval-fraction 0") is None
    names = changed(tmp_path / "model", tmp_path / "out")
    assert "vision_encoder.layers.0.attn.qkv.kernel" in names
    assert all(name.endswith(".kernel") for name in names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mesh model=2", "needs the form fsdp=8"),
        ("--mesh data=4", "needs 4 devices, and has 2"),
        ("--mesh data=2 --batch-size 3", "a multiple of 2"),
        ("--freeze-vision", "needs an image encoder"),
        ("--seq-len 8", "nothing to learn from: 40 rows left out, having no reply within 8 tokens"),
        ("--seq-len 1000", "context of 512 tokens"),
        ("--warmup 10", "below the 10 steps"),
    ],
)
def test_mistakes_stop_the_run_before_it_writes(inputs, tmp_path, options, message):
    assert message in finetune(*inputs, tmp_path / "out", options)
    assert not (tmp_path / "out").exists()


def test_an_image_without_a_mask_is_named_before_the_weights_are_read(tmp_path):
    model, data = tmp_path / "model", write_masks(tmp_path / "data")
    brojax.save(tiny_sam(), model)
    (model / "model.safetensors").unlink()
    (data / "masks" / "1.png").unlink()
    assert "1.jpg has no mask" in finetune(model, data, tmp_path / "out")


def test_a_folder_that_holds_a_model_is_not_written_over(inputs):
    assert "holds a model, which would be lost" in finetune(*inputs, inputs[0], "--resume")
