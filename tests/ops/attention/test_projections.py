"""The ops that project their input before they attend, and the summary of their weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.ops.attention import reference
from tests.ops.attention.cases import TOLERANCES, both_ways, normals
from tests.support import assert_close

WIDTH, HEADS = 4, 2


def split_heads(x):
    return x.reshape(*x.shape[:-1], HEADS, -1)


def multi_head(x, context, bias, wq, wk, wv, wo, bq, bv, bo, *, key_mask, query_mask):
    """Causal. The output and the mean weights lie side by side."""
    q, k, v = map(split_heads, (x @ wq + bq, context @ wk, context @ wv + bv))
    scores = np.einsum("...thd,...shd->...hts", q, k) * 0.7 + bias
    queries, keys = scores.shape[-2:]
    visible = key_mask[..., None, None, :] & np.tri(queries, keys, keys - queries, bool)
    weights = reference.softmax(scores, visible)
    out = np.einsum("...hts,...shd->...thd", weights, v).reshape(x.shape) @ wo + bo
    return np.concatenate([out, weights.mean(-3)], -1) * query_mask[..., None]


@pytest.mark.parametrize(
    ("batch", "bias_batch"), [((), ()), ((2, 2), (2, 1))], ids=["no batch", "two batch axes"]
)
def test_cross_attention_with_every_option(batch, bias_batch):
    rng = np.random.default_rng(1)
    masks = {"key_mask": rng.random((*batch, 4)) < 0.7, "query_mask": rng.random((*batch, 3)) < 0.7}

    def op(x, context, bias, wq, wk, wv, wo, bq, bv, bo):
        biases = {"bq": bq, "bv": bv, "bo": bo, "bias": bias}
        options = {"num_heads": HEADS, "scale": 0.7, "causal": True, "return_weights": True}
        results = ops.multi_head_attention(
            x, wq, wk, wv, wo, context=context, **biases, **masks, **options
        )
        return jnp.concatenate(results, -1)

    weights = [(WIDTH, WIDTH), (3, WIDTH), (3, WIDTH), (WIDTH, WIDTH), *[(WIDTH,)] * 3]
    inputs = [(*batch, 3, WIDTH), (*batch, 4, 3), (*bias_batch, HEADS, 1, 4)]
    g, *operands = normals((*batch, 3, WIDTH + 4), *inputs, *weights)
    plain = functools.partial(multi_head, **masks)
    expected = plain(*reference.wide(*operands)), reference.numerical_gradients(plain, operands, g)
    out, grads = jax.jit(both_ways(op))(g, *operands)
    assert_close((out, grads), expected)
    assert not np.asarray(out)[~masks["query_mask"]].any()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_self_attention_takes_float32_weights_with_any_activations(dtype):
    (x,), weights = normals((2, 5, WIDTH), dtype=dtype), normals(*[(WIDTH, WIDTH)] * 4, seed=1)
    weights = [(w / 2).astype(dtype).astype(np.float32) for w in weights]
    out = jax.jit(functools.partial(ops.multi_head_attention, num_heads=HEADS))(x, *weights)
    q, k, v = (split_heads(x.astype(float) @ w) for w in weights[:3])
    assert out.dtype == dtype
    expected = reference.dense(q, q, k, v)[0].reshape(x.shape) @ weights[3]
    assert_close(out, expected, TOLERANCES[dtype])


def rel_pos_self(x, wq, wk, wv, wo, rel_pos_h, rel_pos_w, bq, bk, bv, bo, *, window):
    rows, columns = x.shape[1:3]
    height, breadth = (window, window) if window else (rows, columns)
    x = np.pad(x, [(0, 0), (0, -rows % height), (0, -columns % breadth), (0, 0)])
    out = np.zeros_like(x)
    for top in range(0, rows, height):
        for left in range(0, columns, breadth):
            tile = np.s_[:, top : top + height, left : left + breadth]
            q, k, v = (split_heads(x[tile] @ w + b) for w, b in [(wq, bq), (wk, bk), (wv, bv)])
            heads, _ = reference.rel_pos(q, q, k, v, rel_pos_h, rel_pos_w)
            out[tile] = heads.reshape(x[tile].shape) @ wo + bo
    return out[:, :rows, :columns]


@pytest.mark.parametrize("window", [None, 2])
def test_rel_pos_self_attention_pads_before_it_projects(window):
    tables = [(2 * (window or side) - 1, WIDTH // HEADS) for side in (3, 4)]
    shapes = [*[(1, 3, 4, WIDTH)] * 2, *[(WIDTH, WIDTH)] * 4, *tables, *[(WIDTH,)] * 4]
    g, *operands = (x / 2 for x in normals(*shapes))

    def op(*operands):
        biases = dict(zip(["bq", "bk", "bv", "bo"], operands[7:], strict=True))
        return ops.rel_pos_self_attention(*operands[:7], num_heads=HEADS, window=window, **biases)

    plain = functools.partial(rel_pos_self, window=window)
    out, grads = jax.jit(both_ways(op))(g, *operands)
    assert_close(out, plain(*reference.wide(*operands)))
    # The gradient of bk is zero, so the error is measured against all of them together.
    expected = reference.numerical_gradients(plain, operands, g)
    assert_close(np.concatenate(grads, None), np.concatenate(expected, None))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_token_moments(dtype):
    weights = np.zeros((1, 2, 3, 3), dtype)
    weights[0, 1, 2, 0] = 0.5
    weights[0, 0, 0, 1], weights[0, 1, 2, 1] = 3, 1
    g = (np.zeros((1, 3), np.float32), np.ones((1, 3, 2), np.float32))
    (mass, centroid), (grad,) = jax.jit(both_ways(ops.attention_token_moments))(g, weights)
    assert mass.dtype == centroid.dtype == jnp.float32
    assert mass.tolist() == [[0.5, 4, 0]]
    assert centroid.tolist() == [[[1, 2], [0.25, 0.5], [0, 0]]]
    steps = np.indices((2, 3)).sum(0)
    assert_close(grad[0], np.stack([(steps - 3) / 0.5, (steps - 0.75) / 4, 0 * steps], -1))
