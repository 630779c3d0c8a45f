import json

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType

import brojax
from brojax.adapters import add_lora, load_lora, merge_lora, save_lora
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids
from tests.training.toy import Net, arrays, assert_same_bits, batch, randomise_adapters

IDS = token_ids(2, 8)


def decoder():
    return tiny_model(num_hidden_layers=1, tie_word_embeddings=False)


@jax.jit
def logits_and_loss(model):
    return model(IDS), model.loss(IDS, labels=IDS)


def adapted(model, **options):
    add_lora(model, rank=2, rngs=nnx.Rngs(0), **options)
    return randomise_adapters(model)


def adapter_names(model):
    return {name.removesuffix(".lora_a") for name in arrays(model) if name.endswith("lora_a")}


def test_only_the_adapters_train_and_they_start_at_no_change():
    model, x = Net(), batch(0)["x"]
    model.eval()
    expected = jax.jit(Net.__call__)(model, x)
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    assert_close(jax.jit(Net.__call__)(model, x), expected, 0)

    model.train()  # Or a batch norm whose weights are frozen would keep its statistics.
    before, adam, seen = arrays(model), brojax.optim.adam(0.1), set()
    optimizer = adam._replace(init=lambda weights: seen.update(weights) or adam.init(weights))
    brojax.train(model, batch, optimizer=optimizer, steps=2, progress=False)
    assert seen == {"first.lora_a", "first.lora_b", "last.lora_a", "last.lora_b"}
    changed = {name for name, value in arrays(model).items() if (value != before[name]).any()}
    assert changed - seen == {"norm.mean", "norm.var", "dropout.rngs.count"}

    merge_lora(model)
    brojax.train(model, batch, optimizer=optimizer, steps=1, progress=False)
    assert {"first.kernel", "norm.scale"} < seen


def test_merging_keeps_the_results_and_is_needed_for_a_save(tmp_path):
    model, plain = adapted(decoder(), alpha=6, targets=["model", "lm_head"]), arrays(decoder())
    held, expected = arrays(model), logits_and_loss(model)
    with pytest.raises(ValueError, match="call merge_lora first"):
        brojax.save(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()

    merge_lora(model)
    brojax.save(model, tmp_path / "model")
    merged = brojax.load(tmp_path / "model")
    assert_close(logits_and_loss(merged), expected)
    change = 3 * held["lm_head.lora_a"] @ held["lm_head.lora_b"]
    assert_close(arrays(merged)["lm_head.kernel"], plain["lm_head.kernel"] + change)


def test_targets_match_whole_parts_of_a_path():
    assert len(adapter_names(adapted(decoder()))) == 7  # Not the head.
    model = adapted(decoder(), targets=["q_proj", "0.mlp.up_proj"])
    assert adapter_names(model) == {"model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"}
    with pytest.raises(ValueError, match="matches proj; the model has down_proj, gate_proj"):
        adapted(decoder(), targets=["q_proj", "proj"])
    with pytest.raises(ValueError, match="up_proj has an adapter already"):
        adapted(model)


def test_a_shared_layer_stays_shared_in_any_container():
    class Sharing(nnx.Module):
        def __init__(self):
            self.one = Net().last
            self.stack = nnx.Sequential(self.one)
            self.others = nnx.data({"key": (self.one,)})

    model = adapted(Sharing())
    assert model.one is model.stack.layers[0] is model.others["key"][0]
    assert model.one.rank == 2
    merge_lora(model)
    assert isinstance(model.others["key"][0], nnx.Linear)


def test_adapters_train_and_merge_on_an_explicit_mesh():
    def run(mesh):
        model = Net(dropout=0)
        model.first.kernel.set_value(jax.device_put(model.first.kernel[...], mesh))
        add_lora(model, rank=2, rngs=nnx.Rngs(0))
        brojax.train(model, batch, optimizer=brojax.optim.sgd(0.1), steps=2, progress=False)
        merge_lora(model)
        return model.first.kernel[...]

    mesh = jax.make_mesh((2,), ("fsdp",), (AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "fsdp"))
    merged = run(sharding)
    assert merged.sharding == sharding
    assert_close(merged, run(None))


def test_saved_adapters_replace_those_of_another_model(tmp_path):
    model = adapted(decoder(), targets="self_attn")
    add_lora(model, rank=3, alpha=1.5, rngs=nnx.Rngs(0), targets="up_proj")
    save_lora(model, tmp_path)
    load_lora(other := adapted(decoder()), tmp_path)
    assert_same_bits(arrays(other), arrays(model))
    assert jax.tree.structure(other) == jax.tree.structure(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "lacks norm.bias"),
        ({"modules_to_save": "norm"}, "a list of names"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"rank_pattern": {"*_proj": 4}}, "regular expressions"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 4}, "has shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, changes, message):
    save_lora(adapted(Net()), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        load_lora(model := Net(), tmp_path)
    assert not adapter_names(model)


def test_an_adapter_for_another_model_is_refused(tmp_path):
    save_lora(adapted(Net()), tmp_path)
    with pytest.raises(ValueError, match=r"holds .*first\.lora_A.* has no place"):
        load_lora(decoder(), tmp_path)
