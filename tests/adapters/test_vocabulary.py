import json

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import brojax
from tests.models.qwen_vl.support import write_vision_checkpoint
from tests.support import assert_close
from tests.tiny import BYTE_VOCABULARY, write_chat_checkpoint
from tests.training.changes import nudge
from tests.training.toy import arrays, assert_same_bits, randomise_adapters

OLD, TOKENS = BYTE_VOCABULARY, ["<oak>", "<ash>", "<elm>", "<yew>"]
NEW = OLD + len(TOKENS)


def checkpoint(folder, spare=0, tied=False):
    options = {"vocab_size": OLD + spare, "tie_word_embeddings": tied, "num_hidden_layers": 1}
    return write_chat_checkpoint(folder / "base", **options)


def with_tokens(folder):
    processor = brojax.load_processor(folder)
    processor.tokenizer.add_tokens(TOKENS)
    return processor


def tables(model):
    head = [] if model.lm_head is None else [model.lm_head.kernel[...].T]
    return [np.array(table) for table in (model.model.embed_tokens.embedding[...], *head)]


def grown(table, old=OLD):
    mean = table[:old].astype("f8").mean(0)
    return np.concatenate([table[:old], [mean] * len(TOKENS), table[old + len(TOKENS) :]])


@pytest.mark.parametrize(("spare", "tied"), [(0, True), (0, False), (1, False), (9, True)])
def test_new_rows_are_the_mean_and_the_saved_folder_knows_the_tokens(tmp_path, spare, tied):
    base = checkpoint(tmp_path, spare, tied)
    model, processor = brojax.load(base), with_tokens(base)
    expected = [grown(table) for table in tables(model)]
    brojax.grow_vocabulary(model, processor)
    assert_close(tables(model), expected, 1e-7)
    assert model.prepare(**processor("<yew>"))["input_ids"].tolist() == [[NEW - 1]]

    trained = arrays(nudge(model))
    brojax.grow_vocabulary(model, processor)
    brojax.save(model, tmp_path / "out")
    saved = brojax.load(tmp_path / "out")
    assert_same_bits(arrays(saved), trained)
    assert saved.config == model.config
    assert (saved.config.vocab_size, saved.lm_head is None) == (max(NEW, OLD + spare), tied)
    assert brojax.load_processor(tmp_path / "out")("<yew>")["input_ids"].tolist() == [[NEW - 1]]


def test_with_no_new_token_nothing_changes(tmp_path):
    base = checkpoint(tmp_path, spare=5)
    brojax.grow_vocabulary(model := brojax.load(base), brojax.load_processor(base))
    assert jax.tree.structure(model) == jax.tree.structure(brojax.load(base))
    assert_same_bits(arrays(model), arrays(brojax.load(base)))


def test_a_nested_config_follows_and_an_abstract_model_grows(tmp_path):
    base = write_vision_checkpoint(tmp_path / "base", "qwen3_vl")
    model, processor = brojax.load(base), with_tokens(base)
    outline = nnx.eval_shape(lambda: brojax.from_config(base, rngs=nnx.Rngs(0)))
    expected = json.loads((base / "config.json").read_text())
    expected["text_config"]["vocab_size"] += len(TOKENS)
    for each in (outline, model):
        brojax.grow_vocabulary(each, processor)
    assert outline.config == model.config
    assert [x.shape for x in jax.tree.leaves(outline)] == [x.shape for x in jax.tree.leaves(model)]
    brojax.save(model, base)
    assert json.loads((base / "config.json").read_text()) == expected


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_grown_tables_stay_split_over_a_mesh(tmp_path, kind):
    base, mesh = checkpoint(tmp_path, spare=1), jax.make_mesh((2,), ("fsdp",), (kind,))
    model = brojax.load(base, mesh=mesh)
    brojax.grow_vocabulary(model, with_tokens(base))
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    brojax.save_lora(model, tmp_path / "adapter")
    brojax.load_lora(again := brojax.load(base, mesh=mesh), tmp_path / "adapter")
    for each in (model, again):
        for table in (each.model.embed_tokens.embedding, each.lm_head.kernel):
            assert 2 * table.get_value().addressable_shards[0].data.size == NEW * 32
        assert_close(tables(each), [grown(table) for table in tables(brojax.load(base))], 1e-7)


@pytest.mark.parametrize("grow_first", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_adapters_on_the_tables_grow_with_them(tmp_path, grow_first, tied):
    base = checkpoint(tmp_path, tied=tied)
    model, processor = brojax.load(base), with_tokens(base)
    if grow_first:
        brojax.grow_vocabulary(model, processor)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets=["embed_tokens", "lm_head"])
    before = tables(randomise_adapters(model))
    brojax.grow_vocabulary(model, processor)
    assert_close(tables(model), before if grow_first else [grown(table) for table in before], 1e-6)
    brojax.save_lora(model, tmp_path / "adapter")
    brojax.load_lora(again := brojax.load(base), tmp_path / "adapter")
    assert_same_bits(arrays(again), arrays(model))


@pytest.mark.parametrize("grow_first", [False, True])
def test_new_rows_train_under_lora_and_int8_and_travel_in_the_adapter(tmp_path, grow_first):
    base = checkpoint(tmp_path, spare=9 * grow_first)
    model, processor = brojax.load(base), with_tokens(base)
    if grow_first:
        brojax.grow_vocabulary(model, processor)
    brojax.quantize(model, targets=["mlp", "lm_head"])
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets="up_proj")
    brojax.grow_vocabulary(model, processor)
    before, ids = tables(model), processor("".join(TOKENS) + ".")["input_ids"]
    data = [{"input_ids": ids, "labels": ids}]
    brojax.train(model, data, optimizer=brojax.optim.sgd(0.1), steps=1, progress=False)
    for old, new in zip(before, tables(model), strict=True):
        assert (old[OLD:NEW] != new[OLD:NEW]).any(1).all()

    brojax.save_lora(model, tmp_path / "adapter")
    brojax.load_lora(again := brojax.load(base), tmp_path / "adapter")
    brojax.grow_vocabulary(again, processor)
    brojax.merge_lora(again)
    brojax.save(again, tmp_path / "out")
    assert_close(tables(brojax.load(tmp_path / "out")), tables(model), 0)
    assert len(brojax.load_processor(tmp_path / "out").tokenizer) == NEW


def test_rows_from_an_adapter_without_a_tokenizer_are_kept(tmp_path):
    base = checkpoint(tmp_path)
    model, processor = brojax.load(base), with_tokens(base)
    brojax.grow_vocabulary(model, processor)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    brojax.save_lora(nudge(model, "embed_tokens", "lm_head"), tmp_path / "adapter")
    for file in (tmp_path / "adapter").glob("tokenizer*"):
        file.unlink()
    brojax.load_lora(again := brojax.load(base), tmp_path / "adapter")
    brojax.grow_vocabulary(again, processor)
    assert_close(tables(again), tables(model), 0)


def test_a_tokenizer_is_not_taken_for_a_processor(tmp_path):
    base = checkpoint(tmp_path)
    with pytest.raises(TypeError, match="needs to come from load_processor"):
        brojax.grow_vocabulary(brojax.load(base), with_tokens(base).tokenizer)
