"""The best checkpoint, early stopping, and taking a model from a run."""

import functools
import json
import shutil

import numpy as np
import pytest
from flax import nnx

import brojax
from brojax.training._best import Ranking
from tests.training.resuming import contents, run, untimed, written
from tests.training.test_run_folder import as_version_1
from tests.training.toy import Net, Point, arrays, assert_same_bits, batch
from tests.training.walk import walk


def kept(out):
    return sorted(int(path.name) for path in (out / "checkpoints").iterdir())


def test_a_run_stops_early_and_ends_with_its_best_weights_even_if_it_was_interrupted(tmp_path):
    def interrupt(record):
        if record["step"] == 6:
            assert brojax.restore(model := Point(), tmp_path) == model.at[0] == 4
            raise KeyError

    alone, ended_at = walk(None, patience=3)
    assert ended_at == alone[-1]["step"] == 7  # Neither NaN nor a tie is better.

    again = functools.partial(walk, tmp_path, keep_best=True, patience=3, resume=True)
    with pytest.raises(KeyError):
        again(callback=interrupt)
    assert kept(tmp_path) == [4, 6]
    for _ in range(2):  # The second has no patience left, and takes no step.
        records, ended_at = again()
        assert untimed(records) == written(tmp_path) == untimed(alone)
        assert (ended_at, kept(tmp_path)) == (4, [4, 7])

    assert walk(tmp_path, 8, resume=True)[1] == 8
    assert kept(tmp_path) == [4, 8]  # So would a kill before its ranking have left it.
    assert again(steps=8)[1] == 8
    assert kept(tmp_path) == [8]


def test_a_metric_can_rank_the_steps_by_its_maximum(tmp_path, capsys):
    options = {"monitor": "eval_score", "mode": "max", "keep_best": True}
    with pytest.raises(ValueError, match="one of eval_loss, eval_score"):
        walk(tmp_path, **options | {"monitor": "eval_typo"})
    assert walk(tmp_path, 4, **options)[1] == 1
    assert brojax.restore(model := Point(), tmp_path, best=True) == model.at[0] == 1
    with pytest.raises(ValueError, match="by the max of eval_score, and now by the min of eval_l"):
        walk(tmp_path, 4, resume=True, keep_best=True)
    with pytest.raises(ValueError, match="one of eval_loss, eval_score"):
        walk(tmp_path, 4, resume=True, **options | {"monitor": "eval_typo"})

    shutil.rmtree(tmp_path / "checkpoints/1")
    with pytest.raises(FileNotFoundError, match="no best checkpoint; its latest is of step 4"):
        brojax.restore(Point(), tmp_path, best=True)
    assert walk(tmp_path, 4, resume=True, **options)[1] == 4
    assert "step 1 was better by eval_score, but its checkpoint was not" in capsys.readouterr().err


def test_the_evaluation_at_a_former_end_takes_no_patience():
    records = [{"step": step, "eval_loss": float(step)} for step in (2, 4, 5, 6)]
    ranking = Ranking("eval_loss", None, patience=2, eval_every=2)
    assert [ranking.is_out_of_patience(records[:count]) for count in (3, 4)] == [False, True]


def test_a_checkpoint_of_release_1_is_restored_and_can_stay_the_best(out):
    as_version_1(out)
    before = contents(out)
    restored = Net(seed=1)  # All its weights are stored.
    assert brojax.restore(restored, out) == 3
    assert contents(out) == before
    assert restored.dropout.rngs.count[...] == 3

    records = [*written(out)[:2], written(out)[2] | {"eval_loss": 0.0}]
    (out / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    options = {"eval_data": [batch(1000), batch(1001)], "eval_every": 1, "keep_best": True}
    run(model := Net(), out, steps=4, resume=True, **options)
    assert kept(out) == [3, 4]
    assert_same_bits(arrays(model), arrays(restored))


def test_another_model_is_not_restored_into(tmp_path):
    def pair(frozen):
        return nnx.Dict(at=nnx.Param(np.zeros(2, "f")), frozen=nnx.Param(np.float32(frozen)))

    options = {"loss_fn": lambda m, _: m.at[0], "trainable": nnx.PathContains("at")}
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        brojax.restore(pair(1), tmp_path)
    run(pair(1), tmp_path, 1, optimizer=brojax.optim.sgd(1.0), **options)
    for model, message in [
        (other := pair(2), "frozen had other values"),
        (Point(), r"frozen was \[\] and is absent"),
        (Net(), "another model, which had at"),
        (nnx.eval_shape(Point), "outside nnx.eval_shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            brojax.restore(model, tmp_path)
    assert other.at[...].tolist() == [0, 0]
