"""What a loss function returns beside the loss."""

import functools
import sys
import warnings

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import brojax
from brojax.optim import sgd
from tests.training.resuming import written
from tests.training.toy import Point, slope

train = functools.partial(brojax.train, optimizer=sgd(1.0), progress=False)


def over_positive_rows(model, rows):
    real, large = rows > 0, rows > 2
    total, count = (real * rows * (1 + model.at[0])).sum(), real.sum()
    metrics = {
        "size": (real * rows**2).sum() / count,
        "$large": ((large * rows).sum(), large.sum()),
    }
    return (total, count), metrics


@pytest.mark.parametrize("mesh", [None, jax.make_mesh((2,), ("fsdp",))], ids=["one", "mesh"])
def test_metrics_are_means_over_all_the_rows_of_a_step_or_an_evaluation(mesh):
    data = list(np.float32([[4, 0, 0, 0], [0, 0, 0, 0], [1, 2, 0, 3]]))  # One has no targets.
    options = {"loss_fn": over_positive_rows, "mesh": mesh}
    expected = {"loss": 10 / 4, "size": 30 / 4, "$large": 7 / 2}
    model = Point()
    assert brojax.evaluate(model, data, **options) == pytest.approx(expected)
    assert len(model.at[...].devices()) == 1

    first, step = train(model, data, steps=1, accumulate=3, eval_data=data[1:], **options)
    assert {name: step[name] for name in expected} == pytest.approx(expected)
    assert first == pytest.approx(
        {"step": 0, "eval_loss": 2, "eval_size": 14 / 3, "eval_$large": 3}
    )
    assert model.at[...].tolist() == [-2.5, 0]
    assert step["eval_loss"] == -3


def with_first(model, row):
    return slope(model, row), {"$first": row[0], "never": (0, 0)}


def test_metrics_are_shown_plotted_and_given_to_tensorboard(tmp_path, capsys, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *x, **k: (figures.append(f), save(f, *x, **k)))
    data = list(np.float32([[1, 0], [2, 0], [6, 0]]))
    run = functools.partial(train, data=data, loss_fn=with_first, eval_data=data, out=tmp_path)

    def kill(record):
        if record["step"] == 3:
            raise KeyboardInterrupt

    run(Point(), steps=1, progress=True)
    shown = capsys.readouterr().err
    assert "step 1/1  loss 0.0000  $first 1.0000" in shown
    assert "held-out loss -3.0000  $first 3.0000  never nan" in shown
    with pytest.raises(KeyboardInterrupt):  # Its steps 2 and 3 are in no checkpoint.
        run(Point(), steps=4, resume=True, tensorboard=True, callback=kill, optimizer=sgd(9.0))
    records = run(Point(), steps=2, resume=True, tensorboard=True)
    assert [r.get("$first") for r in written(tmp_path)] == [None, 1, 2]
    assert records[-1]["never"] is None

    _, panel = figures[-1].axes
    assert panel.get_ylabel() == "$first"
    curves = [line.get_xydata().tolist() for line in panel.lines]
    assert curves == [[[1, 1], [2, 2]], [[0, 3], [1, 3], [2, 3]]]

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in "loss", "eval_loss", "$first", "eval_$first", "grad_norm":
        expected = [(r["step"], r[name]) for r in records if name in r]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_without_tensorboard_the_extra_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ValueError, match=r"brojax\[tensorboard\]"):
        train(Point(), [np.ones(2)], steps=1, loss_fn=slope, out=tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("accuracy", [0.75, 0.0, 87.5])
def test_a_metric_in_the_place_of_the_count_is_warned_of(accuracy):
    def loss(model, row):
        return 1 + slope(model, row), row[0]

    data = [np.float32([accuracy, 1])]
    with pytest.warns(UserWarning, match=r'return \(loss, \{"name": value\}\)'):
        train(Point(), data, steps=1, loss_fn=loss)
    with warnings.catch_warnings(action="error"):
        train(Point(), data, steps=1, loss_fn=lambda *x: (loss(*x), {}))
