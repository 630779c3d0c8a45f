import functools
import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_expit, log_softmax

import brojax
from tests.cli.finetuning import changed, command, finetune, records
from tests.models.qwen_vl.support import picture, write_vision_checkpoint
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids, write_chat_checkpoint
from tests.training.resuming import written
from tests.training.toy import arrays, assert_same_bits, randomise_adapters

PAIRS = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no" * (1 + n % 3)} for n in range(20)]


def write_rows(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    model = write_chat_checkpoint(folder / "model", num_hidden_layers=1)
    return model, write_rows(folder / "pairs.jsonl", PAIRS)


def test_packed_pairs_have_the_loss_of_their_documents_alone():
    """Three pairs, a row that one fills to its end, and an empty row."""
    model, reference = (tiny_model(num_hidden_layers=1, seed=seed) for seed in (0, 2))
    lengths, ids = [[3, 4, 2, 2, 5, 3], [12, 9], []], token_ids(3, 21)
    segments = np.full(ids.shape, -1)
    for row, own in zip(segments, lengths, strict=True):
        row[: sum(own)] = np.repeat(range(len(own)), own)
    labels = np.where(segments >= 0, ids, -100)
    batch = model.prepare(input_ids=ids, labels=labels, segment_ids=segments)
    batch["is_chosen"] = segments % 2 == 0

    logits = jax.jit(lambda model, ids: model(ids))
    documents = [ids[r, segments[r] == n] for r in (0, 1) for n in range(len(lengths[r]))]

    def likelihood(model, ids):
        log_p = log_softmax(np.float64(logits(model, np.resize(ids, (1, 12)))[0]), axis=1)
        return log_p[np.arange(len(ids) - 1), ids[1:]].sum()

    rewards = 0.3 * np.array([likelihood(model, d) - likelihood(reference, d) for d in documents])
    margins = rewards[::2] - rewards[1::2]
    assert 0 < (margins > 0).mean() < 1
    expected = {
        "loss": -log_expit(margins).mean(),
        "margin": margins.mean(),
        "accuracy": (margins > 0).mean(),
        "chosen_reward": rewards[::2].mean(),
        "rejected_reward": rewards[1::2].mean(),
    }
    loss_fn = functools.partial(brojax.dpo_loss, beta=0.3)
    measured = brojax.evaluate(model, [batch], loss_fn=loss_fn, reference=reference)
    assert measured == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match=r"holds preference pairs; pass loss_fn=brojax\.dpo_loss"):
        brojax.evaluate(model, [batch])
    del batch["is_chosen"]
    with pytest.raises(ValueError, match="batch has no is_chosen"):
        brojax.dpo_loss(model, batch, reference)


def test_a_margin_so_wide_that_the_gradient_underflows_is_no_divergence(inputs, tmp_path):
    rows = write_rows(tmp_path / "long.jsonl", [row | {"rejected": "no" * 20} for row in PAIRS])
    out = tmp_path / "out"
    assert finetune(inputs[0], rows, out, "--seq-len 128 --steps 30 --beta 0.3") is None
    last = records(out)[-1]
    assert last["grad_norm"] == 0 < last["loss"]


def test_the_command_learns_preferences_in_full_and_resumes_exactly(inputs, tmp_path, monkeypatch):
    held_out = [row | {"prompt": f"{n}!"} for n, row in enumerate(PAIRS[:3])]
    options = f"--seq-len 128 --eval-data {write_rows(tmp_path / 'held.jsonl', held_out)}"
    options += " --patience 9 --save-every 5"
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert finetune(*inputs, whole, options) is None
    before, first, *_, last = records(whole)
    assert [before["eval_loss"], first["loss"]] == pytest.approx([math.log(2)] * 2, 1e-6)
    assert last["eval_accuracy"] == 1
    assert last["eval_margin"] > 1

    def interrupt(record):
        if record["step"] == 4:
            raise ValueError("cut short")

    with monkeypatch.context() as patch:
        patch.setattr(brojax, "train", functools.partial(brojax.train, callback=interrupt))
        assert "cut short" in finetune(*inputs, cut, options)
    for other, cause in {
        "--beta 0.2": "beta at 0.1, and now it is 0.2",
        "--no-dpo": "a reference model",
        f"--eval-data {inputs[1]}": "other held-out data",
    }.items():
        assert f"began with {cause}" in finetune(*inputs, cut, f"{options} --resume {other}")
    assert finetune(*inputs, cut, f"{options} --resume") is None
    assert written(cut) == written(whole)
    assert_same_bits(arrays(brojax.load(cut)), arrays(brojax.load(whole)))


def test_an_adapter_that_trains_on_is_part_of_the_reference_on_a_mesh(inputs, tmp_path):
    brojax.add_lora(model := brojax.load(inputs[0]), rank=2, rngs=nnx.Rngs(0))
    brojax.save_lora(randomise_adapters(model), tmp_path / "adapter")
    options = f"--adapter {tmp_path / 'adapter'} --batch-size 2 --eval-fraction 0 --steps 3"
    for name, more in {"one": "", "two": "--mesh fsdp=2"}.items():
        assert finetune(*inputs, tmp_path / name, f"{options} --optimizer sgd {more}") is None
    one, two = ([r["loss"] for r in records(tmp_path / name)] for name in ("one", "two"))
    assert one[0] == pytest.approx(math.log(2), 1e-6)
    assert one[2] < one[0] - 0.01
    assert_close(two, one)


def test_new_adapters_learn_pairs_with_images(tmp_path):
    model = write_vision_checkpoint(tmp_path / "model", "qwen2_vl")
    picture(8, 8).save(tmp_path / "a.png")
    data = write_rows(tmp_path / "pairs.jsonl", [PAIRS[0] | {"images": ["a.png"]}])
    assert finetune(model, data, tmp_path / "out", "--seq-len 128 --lora-rank 2 --steps 3") is None
    first, _, last = records(tmp_path / "out")
    assert first["loss"] == pytest.approx(math.log(2), 1e-6)
    assert last["margin"] > 0.05
    assert any(name.startswith("visual.") for name in changed(model, tmp_path / "out"))


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("", "peak rate of 1e-06"),
        ("--lora-rank 2", "peak rate of 1e-05"),
        ("--no-dpo", "peak rate of 2e-05"),
        ("--no-dpo --beta 0.2", "--beta is for DPO"),
        ("--beta 0", "--beta is 0.0; it needs to be above 0"),
        ("--eval-data absent.jsonl", "there is no file or folder absent.jsonl"),
    ],
)
def test_the_rate_and_the_mistakes(inputs, capsys, options, shown):
    error = command("finetune", *inputs, "--dry-run", *options.split())
    assert shown in (error or capsys.readouterr().out)
