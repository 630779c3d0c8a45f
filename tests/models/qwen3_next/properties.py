"""What a hybrid owes packed and padded rows, on whichever implementation `run` uses."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import assert_close
from tests.tiny import token_ids


def assert_packed_documents_stand_alone(model, run, tolerance):
    """Documents of 37 and 50 tokens, with no id in common. The model's head must be untied."""
    first, second = token_ids(37) % 40, 40 + token_ids(50) % 40
    ids = np.stack([np.r_[first, second], np.r_[second, first]])
    segment_ids = np.stack([np.repeat([0, 1], [37, 50]), np.zeros(87, int)])
    labels = np.where((ids >= 40) & [[True], [False]], ids, -100)

    def logits_and_gradient(model):
        def loss(model):
            logits = model(ids, segment_ids=segment_ids).astype("float32")
            return jnp.where(labels[..., None] >= 0, logits**2, 0).mean(), logits

        gradients, logits = jax.grad(loss, has_aux=True)(model)
        return logits, gradients.model.embed_tokens.embedding[...]

    logits, gradient = jax.device_get(run(logits_and_gradient, model))
    assert_close(logits[0, 37:], logits[1, :50], tolerance)
    assert not gradient[:40].any()
    assert np.isfinite(gradient).all()
    assert gradient[second].any(axis=1).all()


def assert_left_padding_leaves_no_trace(model, run, tolerance):
    """Five pads of one id or another before nine tokens, beside those nine and nothing before."""
    prompt = token_ids(9)
    ids = np.stack([np.r_[[0] * 5, prompt], np.r_[[77] * 5, prompt], np.r_[prompt, [3] * 5]])
    mask = np.array([[0] * 5 + [1] * 9] * 2 + [[1] * 14])

    def logits_and_gradients(model, weights):
        def loss(model):
            logits = model(ids, attention_mask=mask).astype("float32")
            real = jnp.stack([logits[0, 5:], logits[1, 5:], logits[2, :9]])
            return (weights[:, None, None] * real**2).mean(), real

        return jax.grad(loss, has_aux=True)(model)

    # At the padding q and k are all zeros, where normalising them has a slope of 1000.
    padded, logits = run(logits_and_gradients, model, np.float32([0.5, 0.5, 0]))
    plain, _ = run(logits_and_gradients, model, np.float32([0, 0, 1]))
    assert_close(np.asarray(logits)[:2], np.asarray(logits)[[2, 2]], tolerance)
    assert_close(padded, plain, 10 * tolerance)

    def caches(model):
        padded = model.extend(model.init_cache(2, 64), ids[:2], attention_mask=mask[:2])[1]
        return padded.layers[0], model.extend(model.init_cache(1, 64), prompt[None])[1].layers[0]

    padded, plain = jax.device_get(run(caches, model))
    assert_close(padded, [np.repeat(x, 2, axis=0) for x in plain], tolerance)
