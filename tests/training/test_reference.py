import jax
import numpy as np
import optax
import pytest
from flax import nnx

import brojax
from brojax.training._step import Learner
from tests.training.resuming import run, untimed
from tests.training.toy import Net, arrays, assert_same_bits, batch


def distance(model, batch, reference):
    theirs = reference(batch["x"])
    return ((model(batch["x"]) - theirs) ** 2).mean(), {"theirs": theirs.sum()}


def test_a_reference_stays_as_it_was_and_a_run_resumes_only_with_it(tmp_path):
    def resumed(model, reference, out, steps):
        options = {"loss_fn": distance, "reference": reference, "resume": True}
        return run(model, tmp_path / out, steps, [batch(0)], **options)

    model, first = Net(), Net()
    first.eval()
    theirs = float(first(batch(0)["x"]).sum())
    records = resumed(model, reference := nnx.clone(model), "whole", 4)
    assert [r["theirs"] for r in records] == pytest.approx([theirs] * 4, 1e-5)
    assert_same_bits(arrays(reference), arrays(Net()))

    resumed(Net(), Net(), "cut", 2)
    with pytest.raises(ValueError, match="began with another reference model: first"):
        resumed(Net(), Net(seed=1), "cut", 4)
    again = Net()
    assert untimed(resumed(again, Net(), "cut", 4)) == untimed(records)
    assert_same_bits(arrays(again), arrays(model))
    brojax.restore(restored := Net(), tmp_path / "cut")
    assert_same_bits(arrays(restored), arrays(model))


def test_frozen_weights_that_the_reference_shares_are_held_once():
    model, mesh = Net(), jax.make_mesh((2,), ("fsdp",))
    options = {"loss_fn": distance, "mesh": mesh, "clip_norm": None, "remat": False}
    options |= {"trainable": nnx.PathContains("last"), "reference": nnx.clone(model)}
    learner = Learner(model, optax.sgd(1), **options)
    weights = [name for name, x in learner.variables.items() if isinstance(x, nnx.Param)]
    assert [name for name in weights if name.endswith("kernel")] == [
        "first.kernel",
        "last.kernel",
        "reference/last.kernel",
    ]


def test_evaluate_takes_a_reference_and_needs_a_loss_for_it():
    assert brojax.evaluate(Net(), [batch(0)], loss_fn=distance, reference=Net())["loss"] == 0
    other = brojax.evaluate(Net(), [batch(0)], loss_fn=distance, reference=Net(seed=1, width=4))
    assert 0.1 < other["loss"] < np.inf
    with pytest.raises(ValueError, match="reference needs a loss_fn"):
        brojax.evaluate(Net(), [batch(0)], reference=Net())
