import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import brojax
from brojax.optim import adam, sgd
from tests.support import assert_close, compilations
from tests.tiny import tiny_model, token_ids
from tests.training.toy import Net, Point, arrays, assert_same_bits, batch, slope, warmed_adam

train = functools.partial(brojax.train, progress=False)


def text_batch(rows=2, seed=0):
    ids = token_ids(rows, 12, seed=seed).astype(np.int32)
    return {"input_ids": ids, "labels": ids}


def test_a_module_learns_and_leaves_records(tmp_path, capsys):
    model, seen, held_out = Net(), [], [batch(1000), batch(1001)]
    start = model.first.kernel[...]
    records = brojax.train(
        model,
        batch,
        optimizer=warmed_adam(),
        steps=40,
        out=tmp_path,
        eval_data=iter(held_out),
        eval_every=15,
        callback=seen.append,
    )
    assert [r["step"] for r in records if "eval_loss" in r] == [0, 15, 30, 40]
    assert records[-1]["eval_loss"] < 0.3 * records[0]["eval_loss"]
    assert [r["learning_rate"] for r in records[1:3]] == pytest.approx([0.01, 0.018])
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert records == seen == [json.loads(line) for line in lines]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "examples/s  0:00:00 left" in capsys.readouterr().err

    assert not np.array_equal(start, model.first.kernel[...])  # And the old array still lives.
    assert model.dropout.rngs.count[...] == 40
    assert model.norm.mean[...].any()
    before, evaluated = arrays(model), brojax.evaluate(model, iter(held_out))
    assert evaluated == {"loss": records[-1]["eval_loss"]}
    assert_same_bits(arrays(model), before)
    assert not model.dropout.deterministic
    model.eval()
    expected = np.mean([jax.jit(Net.loss)(model, **b) for b in held_out])
    assert records[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_accumulation_weighs_batches_by_their_targets():
    def loss(model, losses):
        return (losses * (1 + model.at[0])).sum(), losses.size

    model, data = Point(), [np.float32([4]), np.float32([1, 2, 3])]
    (record,) = train(model, data, optimizer=sgd(1.0), steps=1, accumulate=2, loss_fn=loss)
    assert record["loss"] == 2.5
    assert model.at[...].tolist() == [-2.5, 0]


def test_accumulation_and_remat_give_the_update_of_one_batch_and_keep_weights_tied(tmp_path):
    whole = text_batch()
    whole["labels"] = np.where(np.arange(12) >= [[11], [9]], whole["labels"], -100)
    halves = [{name: a[i : i + 1] for name, a in whole.items()} for i in range(2)]
    one, two = tiny_model(), tiny_model()
    (expected,) = train(one, [whole], optimizer=sgd(0.5), steps=1)
    (record,) = train(two, halves, optimizer=sgd(0.5), steps=1, accumulate=2, remat=True)
    assert record["loss"] == pytest.approx(expected["loss"], rel=1e-6)
    assert_close(arrays(two), arrays(one))

    brojax.save(two, tmp_path)
    loaded = brojax.load(tmp_path)
    assert two.lm_head is loaded.lm_head is None
    assert_same_bits(arrays(loaded), arrays(two))
    table = "model.embed_tokens.embedding"
    assert not np.allclose(arrays(two)[table], arrays(tiny_model())[table])


def test_clipping_scales_only_a_long_gradient():
    model, data = Point(), [np.float32([3, 4]), np.float32([0.5, 0]), np.float32([0, 0])]
    records = train(model, data, optimizer=sgd(1.0), steps=3, loss_fn=slope, clip_norm=1)
    assert [r["grad_norm"] for r in records] == [5, 0.5, 0]
    assert_close(model.at[...], np.array([-1.1, -0.8]))


def test_small_steps_reach_bfloat16_weights():
    model = Point()
    model.at = nnx.Param(jnp.ones(2, jnp.bfloat16))
    train(model, [np.float32([1, 0])], optimizer=sgd(1e-4), steps=10, loss_fn=slope)
    assert model.at.dtype == np.float32
    assert_close(model.at[...], np.array([0.999, 1]), 1e-6)


def test_a_step_that_is_not_finite_changes_nothing(capsys):
    bad = batch(0) | {"y": np.full(8, np.nan, np.float32)}
    clean, troubled = Net(), Net()
    train(clean, [batch(0), batch(1)], optimizer=warmed_adam(), steps=2)
    records = train(troubled, [batch(0), bad, batch(1)], optimizer=warmed_adam(), steps=3)
    assert_same_bits(arrays(troubled), arrays(clean))
    assert [r["loss"] is None and "skipped" in r for r in records] == [False, True, False]
    assert "step 2 changed nothing: its loss or gradient is not finite" in capsys.readouterr().err


def test_a_run_of_steps_that_are_not_finite_stops():
    data = [np.float32([1, 1])] + [np.float32([np.inf, 1])] * 20
    with pytest.raises(FloatingPointError, match="10 steps in a row, up to step 11"):
        train(model := Point(), data, optimizer=sgd(1.0), steps=30, loss_fn=slope)
    assert model.at[...].tolist() == [-1, -1]


def test_a_step_without_targets_changes_nothing():
    def loss(model, batch):
        return slope(model, batch), batch.sum()

    model, data = Point(), [np.float32([1, 0]), np.float32([0, 0])]
    records = train(model, data, optimizer=sgd(1.0, momentum=0.9), steps=2, loss_fn=loss)
    assert records[1]["skipped"] == "it has no targets"
    assert model.at[...].tolist() == [-1, 0]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_nothing_compiles_after_the_first_step(accumulate):
    counts = []
    with compilations() as seen:
        options = {"accumulate": accumulate, "callback": lambda _: counts.append(len(seen))}
        train(Net(), batch, optimizer=warmed_adam(), steps=4, **options)
    assert 0 < counts[0] == counts[-1]


def test_only_the_chosen_weights_train_and_have_optimizer_state():
    def init(weights):
        assert set(weights) == {"last.kernel", "last.bias"}
        return adam(0.1).init(weights)

    model = Net()
    before, optimizer = arrays(model), adam(0.1)._replace(init=init)
    train(model, batch, optimizer=optimizer, steps=1, trainable=nnx.PathContains("last"))
    changed = {name for name, value in arrays(model).items() if (value != before[name]).any()}
    assert changed == {"last.kernel", "last.bias", "norm.mean", "norm.var", "dropout.rngs.count"}


def test_a_frozen_batch_norm_that_is_in_evaluation_mode_stays_so():
    class Probe(nnx.Module):
        def __init__(self):
            def norms():
                bare = nnx.BatchNorm(2, use_scale=False, use_bias=False, rngs=nnx.Rngs(0))
                return nnx.Sequential(brojax.nn.BatchNorm(2, rngs=nnx.Rngs(0)), bare)

            self.backbone, self.head = norms(), norms()

    model, rows = Probe(), np.float32([[1, 2], [3, 6]])
    model.eval()
    options = {"loss_fn": lambda m, x: m.head(m.backbone(x)).sum(), "optimizer": sgd(0.1)}
    before = arrays(model)
    train(model, [rows], steps=1, trainable=nnx.PathContains("head"), **options)
    moved = {name for name, value in arrays(model).items() if (value != before[name]).any()}
    assert {"head.layers.0.mean", "head.layers.0.var", "head.layers.1.var"} <= moved
    assert not [name for name in moved if name.startswith("backbone")]


@pytest.mark.parametrize("kind", ["list", "function", "iterable", "generator"])
def test_each_kind_of_data_is_read_in_order(kind):
    rows = [np.float32([1, 0]), np.float32([2, 0])]
    data = {
        "list": rows,
        "function": lambda index: rows[index % 2],
        "iterable": dict(enumerate(rows)).values(),
        "generator": (rows[index % 2] for index in range(3)),
    }[kind]
    records = train(Point(), data, optimizer=sgd(1.0), steps=3, loss_fn=slope)
    assert [r["grad_norm"] for r in records] == [1, 2, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"x": np.ones(2)}}, "data is a dict"),
        ({"data": []}, "holds no batch"),
        ({"data": iter([np.ones(2)])}, "ran out after 1 batches"),
        ({"steps": 2.0}, "steps is 2.0"),
        ({"accumulate": 0}, "accumulate is 0"),
        ({"clip_norm": 0}, "clip_norm is 0"),
        ({"resume": True}, "out is None"),
        ({"eval_every": 1}, "eval_data is None"),
        ({"eval_data": []}, "no target"),
        ({"eval_data": batch}, "eval_data is a function"),
        ({"keep_best": True}, "keep_best needs out"),
        ({"tensorboard": True}, "tensorboard needs out"),
        ({"patience": 2}, "patience needs eval_every"),
        ({"patience": 0}, "patience is 0"),
        ({"monitor": "accuracy"}, "it needs a held-out field"),
        ({"monitor": "eval_accuracy"}, "which way eval_accuracy gets better"),
        ({"mode": "max"}, "are for keep_best or patience"),
        ({"loss_fn": lambda *x: (slope(*x), {"step": 1})}, "a metric is named 'step'"),
        ({"loss_fn": lambda *x: (slope(*x), {"eval_a": 1})}, "a metric is named 'eval_a'"),
        ({"loss_fn": lambda *x: (slope(*x), {"a": x[1]})}, r"metric a has the shape \(2,\)"),
        ({"loss_fn": lambda *x: (slope(*x), {"a": "0.5"})}, "metric a has the shape str"),
        ({"loss_fn": lambda *x: (slope(*x), 1, {"a": 1})}, "Metrics come beside the loss"),
        ({"loss_fn": None}, "has no method loss"),
        ({"loss_fn": lambda model, batch: model.at[...]}, r"has the shape \(2,\)"),
        ({"trainable": nnx.PathContains("typo")}, "no nnx.Param to train"),
        ({"mesh": jax.make_mesh((2,), ("x",))}, "named data"),
    ],
)
def test_mistakes_are_named(changes, message):
    options = {"data": [np.ones(2)], "optimizer": sgd(1.0), "steps": 2, "loss_fn": slope}
    with pytest.raises((TypeError, ValueError), match=message):
        train(Point(), **options | changes)


@functools.cache
def trained_decoder(shape=None, kind=None, rows=2):
    mesh = shape and jax.make_mesh(shape, ("data", "fsdp"), (kind, kind))
    model, data = tiny_model(num_hidden_layers=1), [text_batch(rows, seed) for seed in range(3)]
    records = train(model, data, optimizer=adam(0.01), steps=3, mesh=mesh)
    return model, np.array([r["loss"] for r in records])


@pytest.mark.parametrize(("shape", "kind"), [((2, 1), AxisType.Auto), ((1, 2), AxisType.Explicit)])
def test_a_mesh_gives_the_losses_of_one_device(shape, kind):
    model, losses = trained_decoder(shape, kind)
    assert_close(losses, trained_decoder()[1])
    table = model.model.embed_tokens.embedding[...]
    assert table.addressable_shards[0].data.shape == (96 // shape[1], 32)


def test_a_model_on_an_explicit_mesh_trains_there_and_stays_there():
    mesh = jax.make_mesh((2,), ("fsdp",), (AxisType.Explicit,))
    model, sharding = Point(), jax.NamedSharding(mesh, jax.P("fsdp"))
    model.at.set_value(jax.device_put(model.at[...], sharding))
    rows = np.ones((3, 2), np.float32)  # The mesh does not divide them.
    train(model, [rows], optimizer=sgd(1.0), steps=2, loss_fn=slope, accumulate=2)
    assert model.at.sharding == sharding
    assert np.asarray(model.at[...]).tolist() == [-6, -6]
