"""Lists of prompts, samples and slots, for every kind of cache."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import brojax
from brojax.generation import _prompts
from brojax.generation._decoder import Decoder
from brojax.models import _registry
from brojax.sharding import weight_sharding
from tests.models.ported import GPT2, TINY_GPT2
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.support import assert_close, compilations
from tests.tiny import LLAMA, tiny_model, token_ids
from tests.tiny_hybrids import QWEN3_NEXT, with_long_memories

NEW, WIDTH = 6, 48
PROMPTS = [token_ids(length, seed=length) for length in (33, 2, 17, 5, 9)]
STOPS = range(3, 96, 4)  # A quarter of the tokens, so that rows end at all steps.
DRAWS = {"max_new_tokens": NEW, "temperature": 2.0, "key": jax.random.key(3), "stop_ids": STOPS}
logits_of = jax.jit(lambda model, batch: model(**batch))


@pytest.fixture(scope="module")
def model():
    return tiny_model(pad_token_id=1, tie_word_embeddings=False)


def singly(model, rows=PROMPTS):
    return [model.prepare(input_ids=[ids]) for ids in rows]


def left_padded(model, rows=PROMPTS):
    ids = np.stack([np.pad(ids, (max(map(len, rows)) - len(ids), 0)) for ids in rows])
    return model.prepare(input_ids=ids, attention_mask=ids > 0)


def assert_follows_whole_passes(model, result, arrays_of_rows, stops=STOPS):
    """Each row's log-probabilities are those of a pass with no cache, and it ends at a stop."""
    for arrays, *row in zip(arrays_of_rows, *jax.device_get(result), strict=True):
        ids, length, log_probs, stopped = row
        whole = np.concatenate([arrays["input_ids"][0], ids[:length]])
        media = {name: x for name, x in arrays.items() if "pixel" in name or "grid" in name}
        logits = np.float64(
            logits_of(model, model.prepare(input_ids=[whole], **media, pad_to=WIDTH))
        )
        logits = logits[0, len(whole) - length - 1 : len(whole) - 1]
        expected = logits[range(length), ids[:length]] - np.log(np.exp(logits).sum(1))
        assert_close(log_probs, np.pad(expected, (0, NEW - length)))
        assert np.isin(ids[:length], stops).tolist() == [False] * (length - 1) + [stopped]
        assert stopped or length == NEW


def test_a_row_is_the_same_in_any_slot_and_any_form_of_batch(model):
    together = brojax.generate(model, left_padded(model), **DRAWS, details=True)
    assert_follows_whole_passes(model, together, singly(model))
    assert len(set(together.lengths.tolist())) > 2
    assert 0 < together.stopped.sum() < len(PROMPTS)
    mixed = [left_padded(model, PROMPTS[:2]), *singly(model, PROMPTS[2:])]
    for batch, slots in (singly(model), None), (left_padded(model), 2), (mixed, 1):
        apart = brojax.generate(model, batch, **DRAWS, slots=slots, details=True)
        np.testing.assert_array_equal(apart.ids, together.ids)
        assert_close(apart.log_probs, together.log_probs)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_a_batch_draws_from_the_key_folded_with_the_step(model, kind):
    key, batch = jax.random.key(1, impl=kind), left_padded(model)
    ids = brojax.generate(model, batch, **DRAWS | {"key": key, "stop_ids": ()})
    whole = np.concatenate([batch["input_ids"], ids], 1)
    logits = logits_of(model, {"input_ids": whole, "attention_mask": whole.cumsum(1) > 0})
    for step in 0, NEW - 1:
        drawn = jax.random.categorical(jax.random.fold_in(key, step), logits[:, 32 + step] / 2)
        np.testing.assert_array_equal(ids[:, step], drawn)


def test_refilled_slots_give_what_each_prompt_gives_alone(model):
    """With penalties, for which a slot has to forget the tokens of its last row."""
    options = DRAWS | {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 1.0}
    alone = np.concatenate([brojax.generate(model, batch, **options) for batch in singly(model)])
    np.testing.assert_array_equal(brojax.generate(model, singly(model), **options, slots=2), alone)


def test_a_generator_whose_draws_would_depend_on_the_slots_is_refused(model):
    with pytest.raises(ValueError, match="need JAX's default generator"):
        brojax.generate(
            model, singly(model), **DRAWS | {"key": jax.random.key(0, impl="rbg")}, slots=2
        )
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="partitionable on"):
        brojax.generate(model, singly(model), **DRAWS, slots=2)


def test_a_free_slot_of_a_hybrid_starts_anew_and_so_never_overflows(monkeypatch):
    model, extend, broken = with_long_memories(tiny_model(QWEN3_NEXT)), Decoder.extend, []

    def watched(*arguments):
        rows = extend(*arguments)
        broken.append(np.isnan(rows.logits).any())
        return rows

    monkeypatch.setattr(Decoder, "extend", watched)
    monkeypatch.setattr(_prompts, "_SHORTEST_CACHE", 32)
    batches = singly(model, [PROMPTS[1], PROMPTS[0][:26], PROMPTS[2]])
    result = brojax.generate(model, batches, **DRAWS | {"stop_ids": ()}, slots=2, details=True)
    assert not any(broken)
    assert_follows_whole_passes(model, result, batches, stops=())


def test_samples_lie_side_by_side_and_share_one_reading_of_the_prompt(model, monkeypatch):
    repeated = singly(model, [ids for ids in PROMPTS for _ in range(3)])
    expected = brojax.generate(model, repeated, **DRAWS, slots=5)
    fed, feed, streamed = [], Decoder.feed, []
    monkeypatch.setattr(Decoder, "feed", lambda *a: fed.append(a[2]["input_ids"][0]) or feed(*a))
    ids = brojax.generate(
        model, singly(model), **DRAWS, samples=3, slots=2, callback=streamed.append
    )
    np.testing.assert_array_equal(ids, expected)
    assert list(map(list, fed)) == list(map(list, PROMPTS))
    assert len(np.unique(ids[:3], axis=0)) == 3
    for row, steps in zip(np.asarray(ids), np.stack(streamed, 1), strict=True):
        assert steps[steps != 1].tolist() == row[row != 1].tolist()


@pytest.mark.parametrize(("cache", "widths"), [(1024, [8, 1, 12, 1]), (32, [9, 20, 9])])
def test_a_shared_beginning_is_read_once_if_the_cache_has_room(model, monkeypatch, cache, widths):
    """One prompt is the beginning of another, and is there twice."""
    monkeypatch.setattr(_prompts, "_SHORTEST_CACHE", cache)
    rows = [PROMPTS[0][:length] for length in (9, 20, 9)]
    fed, feed = [], Decoder.feed
    monkeypatch.setattr(Decoder, "feed", lambda *a: fed.append(a[2]["input_ids"].size) or feed(*a))
    result = brojax.generate(model, singly(model, rows), **DRAWS, slots=2, details=True)
    assert fed == widths
    assert_follows_whole_passes(model, result, singly(model, rows))


def test_a_slot_is_refilled_as_soon_as_its_row_ends(model):
    steps, ends = [], [0, 0]
    result = brojax.generate(
        model, singly(model), **DRAWS, slots=2, details=True, callback=steps.append
    )
    for length in result.lengths.tolist():
        ends[np.argmin(ends)] += length
    assert len(steps) == max(ends)


def test_a_hybrid_that_sees_takes_prompts_with_and_without_images():
    model = tiny_model(CONFIGS["qwen3_5"])
    rows = [2, (4, 6), 3], [7], [(2, 2), 1, (6, 2), 2]
    pair = prompts(rows[0], rows[2], left=[1])
    alone = [prompts(row) for row in (rows[0], rows[2], rows[1])]
    for number, patches in enumerate(np.split(pair["pixel_values"], [24])):
        real = pair["attention_mask"][number] > 0
        alone[number] |= {
            "input_ids": pair["input_ids"][[number]][:, real],
            "pixel_values": patches,
        }
    batches = [model.prepare(**pair), model.prepare(**alone[2])]
    draws = DRAWS | {"temperature": 1.0, "top_k": 3}
    result = brojax.generate(model, batches, **draws, samples=2, slots=2, details=True)
    assert_follows_whole_passes(model, result, [row for row in alone for _ in range(2)])


class Stacked(GPT2):
    """Its cache is a dict, with the rows on the second axis, and a table that all rows share."""

    def init_layer_caches(self, batch_size, max_length):
        layers = super().init_layer_caches(batch_size, max_length)
        return {"layers": jax.tree.map(lambda *x: jnp.stack(x), *layers), "table": jnp.ones(2)}

    def forward(self, input_ids, sequences, caches):
        if caches is None:
            return super().forward(input_ids, sequences, None)
        layers = [jax.tree.map(lambda x, i=i: x[i], caches["layers"]) for i in range(len(self.h))]
        x, layers = super().forward(input_ids, sequences, layers)
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *layers)
        return x, {"layers": stacked, "table": self.next_table(caches["table"])}

    def next_table(self, table):
        return table


def test_a_cache_may_be_any_pytree_whose_changing_arrays_have_rows(monkeypatch):
    class Counting(Stacked):
        def next_table(self, table):
            return table + 1

    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))
    brojax.register("gpt2", Stacked)
    model = tiny_model(TINY_GPT2, n_positions=WIDTH)
    result = brojax.generate(model, singly(model), **DRAWS, slots=2, details=True)
    assert_follows_whole_passes(model, result, singly(model))
    brojax.register("gpt2", Counting)
    with pytest.raises(ValueError, match=r"cache of Counting holds an array of shape \[2\]"):
        brojax.generate(tiny_model(TINY_GPT2, n_layer=1), singly(model), **DRAWS)


@pytest.mark.parametrize("axis", [None, "fsdp", "tensor"])
def test_a_model_in_training_compiles_once_and_no_weight_is_copied(axis):
    config = {"num_hidden_layers": 1, "attention_dropout": 0.5}
    model = brojax.from_config(LLAMA | config, rngs=nnx.Rngs(0))
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets="q_proj")
    mesh = axis and jax.make_mesh((2,), (axis,), (jax.sharding.AxisType.Auto,))
    for _, weight in nnx.iter_graph(model):
        if isinstance(weight, nnx.Param):
            place = weight_sharding(weight.shape, mesh, weight) if mesh else jax.devices()[1]
            weight.set_value(jax.device_put(weight[...], place))
    options = DRAWS | {"samples": 2, "slots": 2, "details": True}
    before = brojax.generate(model, singly(model, PROMPTS[1:3]), **options)
    adapter = model.model.layers[0].self_attn.q_proj.lora_b
    adapter.set_value(jax.device_put(np.ones(adapter.shape, "f4"), adapter[...].sharding))
    model.eval()

    def count_tables(_=None):
        tables.append(sum(x.shape == (96, 32) for x in jax.live_arrays()))

    gc.collect()
    tables = []
    count_tables()
    with compilations() as compiled:
        after = brojax.generate(model, singly(model, PROMPTS[1:3]), **options)
        options |= {"key": jax.random.key(4), "callback": count_tables}
        result = brojax.generate(model, singly(model), **options)
    assert compiled == []
    assert max(tables) == tables[0]
    assert (before.log_probs != after.log_probs).any()
    assert_follows_whole_passes(model, result, [row for row in singly(model) for _ in range(2)])
