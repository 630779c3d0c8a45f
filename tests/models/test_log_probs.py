import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import brojax
from tests.support import assert_close
from tests.tiny import tiny_model, token_ids
from tests.training.toy import randomise_adapters

IDS = token_ids(2, 12)
logits_of = jax.jit(lambda model, ids: model(ids))


def predictions(model, ids, temperature=1):
    """For each token but the first."""
    return log_softmax(np.float64(logits_of(model, ids))[:, :-1] / temperature, axis=-1)


def test_a_packed_row_scores_as_its_documents_do_alone():
    model = tiny_model(num_hidden_layers=1)
    other = tiny_model(num_hidden_layers=1, tie_word_embeddings=False, seed=1)
    labels = np.where(np.arange(12) == 5, -100, IDS)
    packed = model.prepare(
        input_ids=IDS.reshape(1, -1),
        labels=labels.reshape(1, -1),
        segment_ids=np.repeat([[0, 1]], 12, 1),
        pad_to=27,
    )

    @jax.jit
    def scores(model, other):
        warm = model.log_probs(**packed, temperature=2.0)
        return model.log_probs(**packed), warm, model.kl_divergence(other, **packed)

    log_p, log_q = predictions(model, IDS), predictions(other, IDS)
    expected = [
        np.take_along_axis(x, IDS[:, 1:, None], 2)[..., 0]
        for x in (log_p, predictions(model, IDS, 2))
    ]
    expected.append((np.exp(log_p) * (log_p - log_q)).sum(-1))
    for actual, alone in zip(scores(model, other), expected, strict=True):
        at_targets = np.pad(alone, ((0, 0), (1, 0))) * (labels >= 0)
        assert actual.dtype == np.float32
        assert_close(actual[0], np.pad(at_targets.ravel(), (0, 3)))
        assert np.count_nonzero(actual) == 20


@pytest.mark.parametrize("int8", [False, True])
def test_without_adapters_is_the_base_model_on_the_same_arrays(int8):
    model = tiny_model(num_hidden_layers=1)
    if int8:
        brojax.quantize(model)
    base = logits_of(model, IDS)
    with pytest.raises(ValueError, match="without_adapters: the model has no adapters"):
        brojax.without_adapters(model)
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets=["layers", "embed_tokens"])
    randomise_adapters(model)

    held = set(map(id, jax.tree.leaves(model)))
    assert held > set(map(id, jax.tree.leaves(brojax.without_adapters(model))))
    off, on = jax.jit(lambda model: (brojax.without_adapters(model)(IDS), model(IDS)))(model)
    assert_close(off, base, 1e-6)
    assert not np.allclose(on, base, atol=0.1)
