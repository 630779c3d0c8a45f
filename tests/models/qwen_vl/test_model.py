import jax
import jax.numpy as jnp
import numpy as np
import pytest

import brojax
from brojax.models.qwen_vl import _patches
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.support import assert_close, compilations
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model(CONFIGS["qwen2_5_vl"])


@jax.jit
def logits_of(model, batch):
    return model(**batch)


def test_decoding_goes_on_from_the_position_and_not_from_the_slot(model):
    arrays = prompts([3, (4, 6), 3])
    prompt = arrays | {name: arrays[name][:, :-1] for name in ("input_ids", "attention_mask")}

    @jax.jit
    def decode(model, prompt, token):
        _, cache = model.extend(model.init_cache(1, 16), **prompt)
        return cache, model.extend(cache, token)[0]

    cache, logits = decode(model, model.prepare(**prompt), arrays["input_ids"][:, -1:])
    assert (cache.next_position[0], cache.layers[0].lengths[0]) == (8, 11)
    assert_close(logits[0, 0], logits_of(model, model.prepare(**arrays, pad_to=64))[0, 11])


def test_sizes_in_one_bucket_compile_the_tower_once_and_equal_it_unpadded(model, monkeypatch):
    def features(size):
        arrays = prompts([size])
        patches, _ = _patches.pack_patches(
            [arrays["pixel_values"]], arrays["image_grid_thw"], model.config.vision
        )
        return len(patches.pixels), np.asarray(tower(model.visual, patches))[: np.prod(size) // 4]

    tower, sizes = jax.jit(lambda tower, patches: tower(patches)[0]), [(16, 24), (24, 16), (18, 20)]
    with compilations() as compiled:
        padded = [features(size) for size in sizes]
    assert len(compiled) == 1
    monkeypatch.setattr(_patches, "bucket", lambda count, **_: count)
    for size, (length, result) in zip(sizes, padded, strict=True):
        unpadded_length, expected = features(size)
        assert (length, unpadded_length) == (512, np.prod(size))
        assert_close(result, expected)


def test_the_towers_memory_grows_linearly_with_the_patches(model):
    def scratch_bytes(side):
        batch = model.prepare(**prompts([(side, side)]))
        patches = _patches.Patches(*(batch[f"_{name}"] for name in _patches.Patches._fields))
        program = jax.jit(lambda tower, patches: tower(patches)).lower(model.visual, patches)
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(256) <= 4.2 * scratch_bytes(128)


def test_twenty_images_compile_the_whole_model_once(model):
    sizes = [(rows, columns) for rows in (2, 4, 6, 8) for columns in (2, 6, 10, 14, 18)]
    rows = [[3, size, 1 + i % 3] for i, size in enumerate(sizes)] + [[(2, 2), 1, (4, 6), (6, 2)]]

    def run(row):
        logits_of(model, model.prepare(**prompts(row), pad_to=64))
        brojax.generate(model, model.prepare(**prompts(row)), max_new_tokens=2)

    run(rows[0])
    with compilations() as compiled:
        for row in rows[1:]:
            run(row)
    assert not compiled


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5"])
def test_each_packed_document_equals_itself_alone(model_type):
    model = tiny_model(CONFIGS[model_type])
    documents = [[2, (6, 10), 2], [5], [(4, 2), 1, (2, 6), 3]]
    apart = prompts(*documents)
    real = apart["attention_mask"] == 1
    packed = apart | {
        "input_ids": apart["input_ids"][real][None],
        "attention_mask": None,
        "segment_ids": np.nonzero(real)[0][None],
    }
    batch, alone = model.prepare(**packed), model.prepare(**apart)
    # Attention sees only differences of positions, so the logits would not show this.
    np.testing.assert_array_equal(batch["_positions"][0], alone["_positions"][real])
    assert_close(logits_of(model, batch)[0], np.asarray(logits_of(model, alone))[real])


def test_bfloat16_stays_bfloat16_and_close():
    results = []
    for dtype in jnp.bfloat16, jnp.float32:
        model = tiny_model(CONFIGS["qwen3_vl"], dtype=dtype)
        batch = model.prepare(**prompts([2, (6, 10), 2]))
        results.append(logits_of(model, batch))
        assert results[-1].dtype == dtype
    assert_close(*results, 0.05)


def test_an_explicit_mesh_gives_the_same_gradients():
    model = tiny_model(CONFIGS["qwen3_vl"])
    arrays = prompts([2, (6, 10), 2], [1, (4, 2), 3])
    batch = model.prepare(**arrays, labels=arrays["input_ids"])
    gradients = jax.jit(jax.grad(lambda model, batch: model.loss(**batch)))
    expected = gradients(model, batch)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        actual = gradients(jax.device_put(model, jax.P()), jax.device_put(batch, jax.P("data")))
    assert_close(actual, expected, 1e-4)
