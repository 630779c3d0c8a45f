import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from brojax.sharding import weight_sharding
from tests.models.qwen3_next import properties
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids
from tests.tiny_hybrids import QWEN3_5, QWEN3_NEXT, with_long_memories


def on_xla(function, *operands):
    return jax.jit(function)(*operands)


@pytest.fixture(scope="module")
def model():
    return with_long_memories(tiny_model(QWEN3_NEXT))


def test_packed_documents_stand_alone(model):
    properties.assert_packed_documents_stand_alone(model, on_xla, 1e-5)


def test_left_padding_leaves_no_trace():
    model = with_long_memories(tiny_model(QWEN3_5))
    properties.assert_left_padding_leaves_no_trace(model, on_xla, 1e-5)


def test_feeding_the_cache_in_pieces_equals_one_pass(model):
    ids = token_ids(2, 82)
    extend = jax.jit(lambda model, cache, ids: model.extend(cache, ids))
    cache, pieces = model.init_cache(2, 82), []
    for piece in np.split(ids, [1, 41, 42], axis=1):
        logits, cache = extend(model, cache, piece)
        pieces.append(logits)
    assert_close(np.concatenate(pieces, 1), jax.jit(lambda model: model(ids))(model))


def test_a_mesh_with_explicit_axes_gives_the_same_gradients_and_cache():
    model, ids = tiny_model(QWEN3_NEXT, num_hidden_layers=1), token_ids(2, 9)
    mask = np.arange(9) < [[9], [6]]

    @jax.jit
    def run(model, ids, mask):
        gradients = jax.grad(lambda model: model.loss(ids, labels=ids, attention_mask=mask))(model)
        return gradients, model.extend(model.init_cache(2, 9), ids, attention_mask=mask)[1]

    expected = run(model, ids, mask)
    mesh = jax.make_mesh((1, 2), ("data", "fsdp"), (AxisType.Explicit,) * 2)
    model = jax.tree.map(lambda x: jax.device_put(x, weight_sharding(x.shape, mesh)), model)
    with jax.set_mesh(mesh):
        actual = run(model, *jax.device_put((ids, mask), jax.P(("data", "fsdp"))))
    assert_close(actual, expected, 1e-4)
