import functools

import jax
import numpy as np
import pytest
from flax import nnx

from brojax import nn
from tests import cards
from tests.support import assert_close, normal

X, CONTEXT = normal(0, 2, 7, 16), normal(1, 2, 5, 12)


def reference(layer, x, context, visible, slopes=0.0, sinks=-np.inf):
    def project(linear, x):
        return np.asarray(x, np.float64) @ np.asarray(linear.kernel[...]) + linear.bias[...]

    def heads(linear, x):
        size = layer.value_head_dim if linear is layer.v_proj else layer.head_dim
        y = project(linear, x).reshape(*x.shape[:2], -1, size)
        return np.repeat(y, layer.num_heads // y.shape[2], axis=2)

    q, k, v = heads(layer.q_proj, x), heads(layer.k_proj, context), heads(layer.v_proj, context)
    scores = np.einsum("bthd,bshd->bhts", q, k) / np.sqrt(layer.head_dim)
    distances = abs(np.arange(-x.shape[1], 0)[:, None] - np.arange(-context.shape[1], 0))
    weights = np.exp(scores - np.reshape(slopes, (-1, 1, 1)) * distances) * visible
    weights /= weights.sum(-1, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1)))
    heads = np.einsum("bhts,bshd->bthd", weights, v)
    return project(layer.o_proj, heads.reshape(*x.shape[:2], -1))


@pytest.mark.parametrize("is_general", [False, True])
def test_self_attention_in_one_pass_and_through_a_cache(is_general):
    options = {"value_head_dim": 3, "alibi": True, "sinks": True} if is_general else {}
    layer = nn.SelfAttention(
        16, num_heads=6, num_kv_heads=2, head_dim=4, causal=True, **options, rngs=nnx.Rngs(0)
    )
    scoring = {}
    if is_general:
        scoring = {"slopes": 1 / np.array([4, 16, 64, 256, 2, 8]), "sinks": normal(2, 6)}
        layer.sinks[...] = scoring["sinks"]

    @jax.jit
    def run(layer):
        first, cache = layer.extend(layer.init_cache(2, 8), X[:, :4])
        return layer(X), first, layer.extend(cache, X[:, 4:])[0]

    expected = reference(layer, X, X, np.tri(7, dtype=bool), **scoring)
    assert_close(run(layer), (expected, expected[:, :4], expected[:, 4:]))


def test_cross_attention_on_a_context_and_on_its_cache():
    layer = nn.CrossAttention(16, 12, num_heads=2, rngs=nnx.Rngs(0))
    mask = np.arange(5) < np.array([[5], [2]])
    run = jax.jit(lambda layer, context: layer(X, context, key_mask=mask))
    expected = reference(layer, X, CONTEXT, mask[:, None, None])
    assert_close((run(layer, CONTEXT), run(layer, layer.init_cache(CONTEXT))), (expected,) * 2)


def test_both_layers_take_a_mask_and_give_the_log_sum_exp():
    options = {"num_heads": 2, "value_head_dim": 5, "alibi": (0.5, 0.0), "rngs": nnx.Rngs(0)}
    layers = nn.SelfAttention(16, **options), nn.CrossAttention(16, 16, **options)
    mask = ~np.eye(7, dtype=bool)
    for layer, inputs in zip(layers, [(X,), (X, X)], strict=True):
        out, lse = layer(*inputs, mask=mask, return_lse=True)
        assert_close(out, reference(layer, X, X, mask, slopes=(0.5, 0.0)))
        q, k = (np.asarray(p(X)).reshape(2, 7, 2, 8) for p in (layer.q_proj, layer.k_proj))
        scores = np.einsum("bthd,bshd->bhts", q, k) / np.sqrt(8)
        scores[:, 0] -= 0.5 * abs(np.arange(7) - np.arange(7)[:, None])
        assert_close(lse, np.log((np.exp(scores) * mask).sum(-1)))


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (functools.partial(nn.SelfAttention, 16), [X]),
        (functools.partial(nn.CrossAttention, 16, 12), [X, CONTEXT]),
        (functools.partial(nn.RelPosAttention, 16, grid_size=(2, 7)), [X[None]]),
    ],
    ids=["self", "cross", "rel-pos"],
)
def test_dropout_draws_anew_in_each_call_and_not_in_evaluation(build, inputs):
    layer, plain = (build(num_heads=2, dropout_rate=rate, rngs=nnx.Rngs(0)) for rate in (0.5, 0))
    assert not nnx.state(plain, nnx.RngState)
    assert not np.allclose(layer(*inputs), layer(*inputs))
    layer.eval()
    np.testing.assert_array_equal(layer(*inputs), plain(*inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "num_heads is 3; it needs to divide features"),
        ({"num_heads": 4, "num_kv_heads": 3}, "num_kv_heads is 3; it needs to divide num_heads"),
        ({"num_heads": 0}, "num_heads is 0"),
        ({"num_heads": 2, "alibi": [0.5]}, "alibi is .*a slope for each of 2 heads"),
        ({"num_heads": 2, "sinks": [3.0, 4.0]}, "sinks is .*True or False"),
        ({"num_heads": 2, "dropout_rate": 10}, "dropout_rate is 10"),
    ],
)
def test_bad_options_are_named(options, message):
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
