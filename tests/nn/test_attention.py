import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

from brojax import nn
from tests import cards
from tests.support import assert_close, normal

X, CONTEXT = normal(0, 2, 7, 16), normal(1, 2, 5, 12)


def reference(layer, x, context, visible):
    def project(linear, x):
        return np.asarray(x, np.float64) @ np.asarray(linear.kernel[...]) + linear.bias[...]

    def heads(linear, x):
        y = project(linear, x).reshape(*x.shape[:2], -1, layer.head_dim)
        return np.repeat(y, layer.num_heads // y.shape[2], axis=2)

    q, k, v = heads(layer.q_proj, x), heads(layer.k_proj, context), heads(layer.v_proj, context)
    scores = np.einsum("bthd,bshd->bhts", q, k) / np.sqrt(layer.head_dim)
    weights = softmax(np.where(visible, scores, -np.inf), axis=-1)
    return project(layer.o_proj, np.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))


def test_self_attention_in_one_pass_and_through_a_cache():
    layer = nn.SelfAttention(16, num_heads=4, num_kv_heads=2, causal=True, rngs=nnx.Rngs(0))

    @jax.jit
    def run(layer):
        first, cache = layer.extend(layer.init_cache(2, 8), X[:, :4])
        return layer(X), first, layer.extend(cache, X[:, 4:])[0]

    expected = reference(layer, X, X, np.tri(7, dtype=bool))
    assert_close(run(layer), (expected, expected[:, :4], expected[:, 4:]))


def test_cross_attention_on_a_context_and_on_its_cache():
    layer = nn.CrossAttention(16, 12, num_heads=2, rngs=nnx.Rngs(0))
    mask = np.arange(5) < np.array([[5], [2]])
    run = jax.jit(lambda layer, context: layer(X, context, key_mask=mask))
    expected = reference(layer, X, CONTEXT, mask[:, None, None])
    assert_close((run(layer, CONTEXT), run(layer, layer.init_cache(CONTEXT))), (expected,) * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "num_heads is 3; it needs to divide features"),
        ({"num_heads": 4, "num_kv_heads": 3}, "num_kv_heads is 3; it needs to divide num_heads"),
        ({"num_heads": 0}, "num_heads is 0"),
    ],
)
def test_bad_head_counts_are_named(options, message):
    with pytest.raises(ValueError, match=f"SelfAttention: {message}"):
        nn.SelfAttention(16, **options, rngs=nnx.Rngs(0))


def test_only_a_causal_layer_extends_a_cache():
    layer = nn.SelfAttention(16, num_heads=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="causal=True"):
        layer.extend(layer.init_cache(2, 8), X)


def test_a_gpus_cache_has_whole_tiles():
    layer = nnx.eval_shape(lambda: nn.SelfAttention(16, num_heads=2, rngs=nnx.Rngs(0)))
    with cards.tracing_for():
        assert layer.init_cache(1, 13).k.shape[1] == 16
