import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import nn
from tests.support import assert_close, normal
from tests.tiny_hybrids import random_layer, with_long_memories

WIDTH, HEADS, KEY_HEADS, KEY, VALUE = 10, 6, 2, 8, 5
SIZES = {"num_heads": HEADS, "num_key_heads": KEY_HEADS, "head_dim": KEY, "value_head_dim": VALUE}


def build(**options):
    return with_long_memories(random_layer(nn.GatedDeltaNet, WIDTH, **SIZES | options))


def token_by_token(layer, x):
    """One row's result and last state, in float64."""
    layer, x = jax.tree.map(lambda a: np.asarray(a, np.float64), (layer, x))

    def project(name):
        return x @ getattr(layer, f"in_proj_{name}").kernel.get_value()

    def silu(a):
        return a / (1 + np.exp(-a))

    taps = layer.conv1d.kernel.get_value()[:, 0]
    padded = np.pad(project("qkv"), ((len(taps) - 1, 0), (0, 0)))
    mixed = silu(sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps)))
    qk = mixed[:, : 2 * KEY_HEADS * KEY].reshape(len(x), 2, KEY_HEADS, KEY)
    qk = np.repeat(qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6), HEADS // KEY_HEADS, 2)
    values = mixed[:, 2 * KEY_HEADS * KEY :].reshape(len(x), HEADS, VALUE)
    steps = np.logaddexp(0, project("a") + layer.dt_bias.get_value())
    decays, betas = (
        np.exp(-np.exp(layer.A_log.get_value()) * steps),
        1 / (1 + np.exp(-project("b"))),
    )

    state, out = np.zeros((HEADS, KEY, VALUE)), []
    for (q, k), v, decay, beta in zip(qk, values, decays, betas, strict=True):
        state *= decay[:, None, None]
        state += np.einsum("h,hk,hv->hkv", beta, k, v - np.einsum("hk,hkv->hv", k, state))
        out.append(np.einsum("hk,hkv->hv", q, state) / np.sqrt(KEY))
    out = out / np.sqrt(np.square(out).mean(-1, keepdims=True) + 1e-6)
    gated = (out * layer.norm.scale.get_value()).reshape(len(x), -1) * silu(project("z"))
    return gated @ layer.out_proj.kernel.get_value(), state


def test_packed_and_padded_documents_each_equal_the_plain_recurrence():
    layer, x = build(), np.array(normal(0, 1, 92, WIDTH))
    x[0, :5] = np.nan
    mask, segment_ids = np.arange(92)[None] >= 5, np.repeat([[0, 1]], [42, 50], 1)
    y = np.asarray(jax.jit(lambda layer: layer(x, mask=mask, segment_ids=segment_ids))(layer))
    for document in (slice(5, 42), slice(42, 92)):
        assert_close(y[0, document], token_by_token(layer, x[0, document])[0])


@pytest.mark.parametrize(("conv_size", "width"), [(4, 7), (1, 2)], ids=["chunks", "steps"])
def test_ragged_pieces_through_the_cache_equal_the_plain_recurrence(conv_size, width):
    layer, x = build(conv_size=conv_size), np.asarray(normal(0, 4, 2, width, WIDTH))
    lengths = np.array([[1, width], [0, 2], [width, 1], [2, 0]])
    extend = jax.jit(lambda layer, cache, x, lengths: layer.extend(cache, x, lengths=lengths))
    cache, ys = layer.init_cache(2), []
    for piece, kept in zip(x, lengths, strict=True):
        y, cache = extend(layer, cache, piece, kept)
        ys.append(y)

    for row in range(2):
        real = np.arange(width) < lengths[:, row, None]
        actual = np.array(ys)[:, row][real], np.asarray(cache.state)[row]
        assert_close(actual, token_by_token(layer, x[:, row][real]))


def test_a_bfloat16_layer_keeps_a_float32_state_and_the_cache_keeps_its_types():
    layer = build(dtype=jnp.bfloat16, fused_projections=True)
    cache = jax.eval_shape(lambda: layer.init_cache(2))
    y, after = jax.eval_shape(layer.extend, cache, normal(0, 2, 9, WIDTH))
    assert (y.dtype, cache.history.dtype, cache.state.dtype) == ("bfloat16", "bfloat16", "float32")
    assert after == cache


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="num_key_heads is 4; it needs to divide the 6 value"):
        build(num_key_heads=4)
    with pytest.raises(ValueError, match="num_heads is 6; it needs to divide the 10 features"):
        build(head_dim=None)
    layer, x = build(), np.zeros((2, 3, WIDTH), np.float32)
    with pytest.raises(ValueError, match=r"x has shape \[3, 10\]"):
        layer(x[0])
    with pytest.raises(ValueError, match="lengths holds 4; it needs 0 to 3"):
        layer.extend(layer.init_cache(2), x, lengths=np.array([1, 4]))
    for other in (build(conv_size=2), build(value_head_dim=3)):
        with pytest.raises(ValueError, match="cache has shape"):
            layer.extend(other.init_cache(2), x[:, :1])
