import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from brojax import ops
from tests.cards import on_one_cpu
from tests.ops.attention import cases, reference
from tests.ops.attention.cases import both_ways, normals
from tests.support import assert_close


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("lengths", [3, np.array([0, 4])], ids=["shared", "for each row"])
def test_append_writes_after_the_filled_slots(lengths, dtype):
    operands = normals(*[(2, 6, 2, 3)] * 2, *[(2, 2, 2, 3)] * 2, dtype=dtype)
    g = tuple(normals(*[(2, 6, 2, 3)] * 2, dtype=dtype, seed=1))
    caches, grads = jax.jit(both_ways(lambda *x: ops.kv_cache_append(*x, lengths)))(g, *operands)
    new = (np.arange(2)[:, None], np.reshape(lengths, (-1, 1)) + np.arange(2))
    for i in range(2):
        cache, dcache = operands[i].copy(), g[i].copy()
        cache[new], dcache[new] = operands[2 + i], 0
        assert caches[i].dtype == dtype
        assert_close([caches[i], grads[i], grads[2 + i]], [cache, dcache, g[i][new]], 0)


def test_traced_lengths_outside_the_cache_replace_no_other_slot():
    cache, new = np.zeros((2, 4, 1, 1), np.float32), np.ones((2, 2, 1, 1), np.float32).cumsum(1)
    written, _ = jax.jit(ops.kv_cache_append)(cache, cache, new, new, np.array([3, -1]))
    assert np.asarray(written).reshape(2, 4).tolist() == [[0, 0, 0, 1], [2, 0, 0, 0]]


def token_by_token(k_cache, v_cache, q, k, v):
    def step(state, token):
        *caches, lengths = state
        caches = ops.kv_cache_append(*caches, *token[1:], lengths)
        return (*caches, lengths + 1), ops.decode_attention(token[0], *caches, lengths + 1)

    tokens = [x.swapaxes(0, 1)[:, :, None] for x in (q, k, v)]
    (*caches, _), out = lax.scan(step, (k_cache, v_cache, jnp.zeros(len(q), int)), tokens)
    return caches, out[:, :, 0].swapaxes(0, 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_decoding_equals_causal_attention_and_never_copies_the_cache(batch):
    case = cases.attention(batch, 9, 9, (9, 3), causal=True)
    g, *qkv = case.inputs()
    caches = [jnp.asarray(np.ones((batch, 8192, 3, 64), np.float32)) for _ in range(2)]
    lowered = jax.jit(token_by_token, donate_argnums=(0, 1)).lower(*caches, *qkv)
    compiled = lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < caches[0].nbytes / 4
    assert_close(compiled(*caches, *qkv)[1], case.expected(g, *qkv)[0])


def test_unfilled_slots_may_hold_any_finite_values():
    case = cases.decode(np.array([5, 9]), 2, 16, size=8, softcap=4.0)
    g, q, k, v = case.inputs()
    expected = case.expected(g, q, k, v)
    k[0, 5:] = v[0, 5:] = k[1, 9:] = v[1, 9:] = np.finfo(np.float32).max
    assert_close(jax.jit(both_ways(case.function()))(g, q, k, v), expected)


def test_many_rows_of_unequal_lengths_keep_their_places():
    """One CPU device takes them in the order of their lengths, a few at a time."""
    case = cases.decode(np.random.default_rng(0).integers(1, 300, 12), 1, 300, size=8, window=200)
    with on_one_cpu():
        actual = jax.jit(both_ways(case.function()))(*case.inputs())
    assert_close(actual, case.expected(*case.inputs()))


def test_traced_lengths_beyond_the_cache_see_all_of_it():
    g, q, k, v = cases.decode(0, 1, 16, size=8).inputs()
    assert_close(jax.jit(ops.decode_attention)(q, k, v, 99), reference.attention(g, q, k, v)[0])
