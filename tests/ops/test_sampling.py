import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops

P = np.array([0.1, 0.4, 0.2, 0.2, 0.1])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, P),
        ({"temperature": 0.5}, P**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0.2, 0, 0]),  # The tie goes to the lower id.
        ({"top_k": 99}, P),
        ({"top_p": 0.7}, [0, 0.4, 0.2, 0.2, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 0.4, 0.2, 0, 0]),  # Renormalised, one would be left.
    ],
    ids=str,
)
def test_frequencies(options, weights):
    sample = jax.jit(functools.partial(ops.sample_logits, **options))
    ids = sample(jax.random.key(0), np.tile(np.log(P), (100, 100, 1)))
    assert (ids.shape, ids.dtype) == ((100, 100), jnp.int32)
    frequencies, expected = (
        np.bincount(ids.ravel(), minlength=5) / ids.size,
        weights / np.sum(weights),
    )
    np.testing.assert_array_equal(frequencies > 0, expected > 0)
    np.testing.assert_allclose(frequencies, expected, atol=0.02)


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 0}, {"top_p": -0.1}], ids=str)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"sample_logits: {next(iter(options))} is"):
        ops.sample_logits(jax.random.key(0), P, **options)


def test_an_empty_vocabulary_is_refused():
    with pytest.raises(ValueError, match="logits has an empty last axis"):
        ops.sample_logits(jax.random.key(0), P[:0])


def test_a_vocabulary_split_over_an_explicit_axis():
    mesh = jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Explicit,))
    logits = jax.device_put(
        99 * np.eye(4, dtype="f4"), jax.NamedSharding(mesh, jax.P(None, "fsdp"))
    )
    assert ops.sample_logits(jax.random.key(0), logits).tolist() == [0, 1, 2, 3]
