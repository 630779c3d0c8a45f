import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_expit, log_softmax

import brojax
from tests.cli.finetuning import command
from tests.tiny import write_chat_checkpoint
from tests.training.toy import randomise_adapters

PAIRS = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no" * (1 + n % 2)} for n in range(9)]


@pytest.fixture
def figures(capsys):
    def figures(*arguments):
        assert command("evaluate", *arguments, "--seq-len", 128, "--json") is None
        return json.loads(capsys.readouterr().out)

    return figures


def written(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def replies(model, folder, rows, field):
    """For each reply, its tokens' log-probabilities, and whether each is the likeliest."""
    processor, logits = brojax.load_processor(folder), jax.jit(lambda model, ids: model(ids))
    for row in rows:
        (prompt,) = processor(messages=[{"role": "user", "content": row["prompt"]}])["input_ids"]
        reply = processor.tokenizer.encode(f"{row[field]}<|im_end|>")
        ids = np.pad([*prompt, *reply], (0, 32 - len(prompt) - len(reply)))
        log_p = log_softmax(logits(model, ids[None])[0, len(prompt) - 1 :][: len(reply)], 1)
        yield log_p[range(len(reply)), reply], log_p.argmax(1) == reply


def test_the_figures_of_tokens_on_a_mesh(inputs, figures, tmp_path, capsys):
    model = brojax.load(folder := inputs[0])
    rows = [{"prompt": f"{n}?", "completion": "yes"} for n in range(9)]
    data = brojax.load_dataset(rows, brojax.load_processor(folder), model, seq_len=32, batch_size=1)
    brojax.train(model, data, optimizer=brojax.optim.adam(0.02), steps=8, progress=False)
    brojax.save(model, tuned := tmp_path / "tuned")
    rows[0]["completion"] = "yet not"
    each = zip(*replies(model, folder, rows, "completion"), strict=True)
    log_p, is_right = map(np.concatenate, each)
    assert 0 < is_right.mean() < 1

    actual = figures(tuned, file := written(tmp_path / "rows.jsonl", rows), "--mesh", "fsdp=2")
    expected = {"loss": -log_p.mean(), "perplexity": math.exp(-log_p.mean())}
    assert actual == pytest.approx(expected | {"token_accuracy": is_right.mean()}, 1e-4)

    model.model.norm.scale[...] *= 1e6
    brojax.save(model, tmp_path / "sure")
    assert figures(tmp_path / "sure", file)["perplexity"] is None
    assert command("evaluate", tmp_path / "sure", file, "--seq-len", 128) is None
    assert "\nperplexity      inf\n" in capsys.readouterr().out


def test_the_figures_of_pairs(inputs, figures, tmp_path):
    base, model = brojax.load(folder := inputs[0]), brojax.load(folder)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    randomise_adapters(model)
    brojax.save_lora(model, tmp_path / "adapter")
    own, fixed = (
        [[p for p, _ in replies(m, folder, PAIRS, side)] for side in ("chosen", "rejected")]
        for m in (model, base)
    )
    sums, means = (np.array([list(map(f, side)) for side in own]) for f in (np.sum, np.mean))
    chosen, rejected = 0.3 * (sums - [list(map(np.sum, side)) for side in fixed])
    likelier = {
        "preference_accuracy": np.greater(*sums).mean(),
        "preference_accuracy_per_token": np.greater(*means).mean(),
    }
    expected = likelier | {
        "loss": -log_expit(chosen - rejected).mean(),
        "accuracy": (chosen > rejected).mean(),
        "margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }

    file = written(tmp_path / "pairs.jsonl", PAIRS)
    unmerged = figures(folder, file, "--adapter", tmp_path / "adapter", "--beta", 0.3)
    assert unmerged == pytest.approx(expected, 1e-3)
    brojax.merge_lora(model)
    brojax.save(model, merged := tmp_path / "merged")
    assert figures(merged, file, "--reference", folder, "--beta", 0.3) == pytest.approx(
        expected, 1e-3
    )
    assert figures(merged, file) == pytest.approx(likelier)


def test_the_reference_lacks_the_whole_weights_of_an_adapter_too(inputs, figures, tmp_path):
    model = brojax.load(folder := inputs[0])
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    model.model.norm.scale[...] *= 2
    brojax.save_lora(model, tmp_path / "adapter")
    asked = folder, written(tmp_path / "pairs.jsonl", PAIRS), "--adapter", tmp_path / "adapter"
    assert (expected := figures(*asked, "--reference", folder))["margin"] != 0
    assert figures(*asked) == expected


def test_mistakes_are_named(inputs, tmp_path):
    folder, rows = inputs
    pairs = written(tmp_path / "pairs.jsonl", PAIRS)
    processor = brojax.load_processor(other := write_chat_checkpoint(tmp_path / "other"))
    processor.tokenizer.add_tokens(["<new>"])
    processor.tokenizer.save_pretrained(other)
    for arguments, message in [
        ([tmp_path / "gone.jsonl"], "there is no file"),
        ([rows, "--reference", folder], "--reference is for DPO"),
        ([pairs, "--beta", 0.2], "--beta is for DPO"),
        ([pairs, "--reference", folder, "--beta", 0], "beta is 0.0; it needs to be above 0"),
        ([pairs, "--reference", other], "--reference needs the tokens of"),
    ]:
        assert message in command("evaluate", folder, *arguments)
