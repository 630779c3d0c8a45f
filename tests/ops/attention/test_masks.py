"""Which keys a query sees, however the scores are cut into tiles."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brojax import ops
from brojax._attention_spec import Band, Scoring
from brojax.ops._attention import _tiles, _visibility, _xla
from tests import cards
from tests.ops.attention import cases, reference
from tests.ops.attention.cases import both_ways, normals
from tests.support import assert_close, compilations


def assert_all_close(actual, expected, tolerance=1e-5):
    """By element, since a drawn mask can make a whole gradient zero."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(got, float), want, atol=tolerance, rtol=tolerance)


def through_the_loops(g, q, k, v, bias, **masks):
    """Leaves out the ops' own jit, whose trace would outlive a test's choice of tiles."""

    def run(g, q, k, v, bias):
        positions = _visibility.newest_positions(k.shape[1], *q.shape[:2])
        visibility = _visibility.around(positions, k.shape[1], **masks)
        operands = (q, k, v, visibility, Scoring(q.shape[-1] ** -0.5, bias=bias))
        out, lse, _ = _xla.forward(*operands)
        *grads, dscoring = _xla.backward(*operands, out, lse, g)
        return out, (*grads, dscoring.bias)

    return jax.jit(run)(g, q, k, v, bias)


@given(st.data(), st.integers(0, 2**16))
def test_any_masks_in_any_tiles(data, seed):
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    queries, keys = rng.integers(1, 24, 2).tolist()
    masks = {"causal": data.draw(st.booleans()), "window": data.draw(st.none() | st.integers(1, 9))}
    if data.draw(st.booleans()):
        masks["key_mask"] = rng.random((batch, keys)) < 0.7
    if data.draw(st.booleans()):
        queries, masks["segment_ids"] = keys, rng.integers(-1, 3, (batch, keys))
    pairs = batch, key_heads * group, queries, keys
    bias, mask = (tuple(rng.choice([1, n]) for n in pairs) for _ in range(2))
    if data.draw(st.booleans()):
        masks["mask"] = rng.random(mask) < rng.random()
    inputs = cases.attention(batch, queries, keys, (key_heads * group, key_heads), 4, bias).inputs()
    whole_or_one = (int(rng.choice([1, n])) for n in (batch, key_heads))
    tile = _tiles.TileShape(*whole_or_one, *(int(rng.integers(n)) + 1 for n in (queries, keys)))
    with mock.patch.object(_tiles, "tile_shape", return_value=tile):
        results = through_the_loops(*inputs, **masks)
    assert_all_close(results, reference.attention(*inputs, **masks))


def test_the_tiles_and_products_of_an_accelerator():
    inputs = cases.attention(2, 520, 530, (4, 2), 8, (1, 4, 1, 530)).inputs(jnp.bfloat16)
    with cards.tracing_for():
        shapes = (64, 4096, 32, 128), (64, 4096, 8, 128)
        assert _tiles.large_tile_shape(*shapes, Band()).batch == 64  # It may be split over two.
        results = through_the_loops(*inputs, causal=True)
    assert_close(results, reference.attention(*inputs, causal=True), cases.TOLERANCES[jnp.bfloat16])


@given(st.integers(1, 40), st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 40))
def test_a_tile_on_one_cpu_fits_its_operands_and_the_cache(batch, queries, keys, heads):
    with cards.on_one_cpu():
        tile = _tiles.tile_shape((batch, queries, heads, 64), (batch, keys, heads, 64), None)
    assert batch % tile.batch == heads % tile.key_heads == 0
    assert tile.queries <= queries
    assert tile.keys <= keys
    assert np.prod(tile) <= 2**20


@jax.jit
def packed_both_ways(g, q, k, v, query_ends, key_ends):
    return both_ways(lambda *qkv: ops.varlen_attention(*qkv, query_ends, key_ends, causal=True))(
        g, q, k, v
    )


@pytest.mark.parametrize("seed", range(12))
def test_traced_offsets_anywhere_compile_once(seed):
    rng = np.random.default_rng(seed)
    ends = [np.sort(rng.choice([0, n, *rng.integers(n, size=5)], 6)) for n in (150, 170)]
    case = cases.varlen(*ends, 150, 170, size=8, causal=True)
    inputs = case.inputs()
    packed_both_ways(*inputs, *np.zeros((2, 6), int))
    with compilations() as compiled:
        results = packed_both_ways(*inputs, *ends)
    assert not compiled
    assert_all_close(results, case.expected(*inputs))


def test_bounds_stay_among_the_keys_whatever_traced_offsets_hold():
    ends = jnp.array([-5, 90, 3, 2**31 - 1])
    visibility = jax.jit(lambda: _visibility.packed(jnp.arange(4) * 3, ends, 9, 9, causal=True))()
    assert np.min(visibility.first) >= 0
    assert np.max(visibility.last) < 9


@pytest.mark.parametrize("max_seqlen", [70, 10_000])
def test_the_maxima_change_no_result(max_seqlen):
    case = cases.varlen([0, 70, 100], [0, 30, 100], 100, 100, size=8)
    g, *qkv = case.inputs()
    out = case.function()(*qkv, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen)
    assert_close(out, case.expected(g, *qkv)[0])


def test_a_causal_query_lines_up_with_the_last_key():
    q, k = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 5, 1, 1), np.float32)
    v = k.cumsum(1)
    assert ops.attention(q, k, v, causal=True).item() == pytest.approx(3)
    assert ops.decode_attention(q, k, v, 5).item() == pytest.approx(3)


@pytest.mark.parametrize("hidden_by", ["masks", "bias"])
def test_a_row_that_sees_nothing_is_zero_and_so_are_its_gradients(hidden_by):
    real = np.array([[True, True, True, False]])
    options = {"key_mask": real, "segment_ids": real.astype(int)}
    if hidden_by == "bias":
        options = {"bias": np.where(real & real.T, 0, -np.inf)}
    inputs = normals(*[(1, 4, 1, 8)] * 4)
    results = jax.jit(both_ways(lambda *qkv: ops.attention(*qkv, **options)))(*inputs)
    results = [np.asarray(x) for x in jax.tree.leaves(results)]
    assert not any(x[:, 3].any() for x in results)
    assert_close([x[:, :3] for x in results], reference.attention(*(x[:, :3] for x in inputs)))


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_a_row_of_huge_biases_has_the_gradients_of_the_plain_formula(huge):
    """In float32 the bias swallows the products, and the row's weights are even."""
    bias = np.where(np.tril(np.ones((6, 6)), -1), 0, huge).astype(np.float32)

    def plain(q, k, v, bias):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 2 + bias)
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    inputs = *normals(*[(1, 6, 1, 4)] * 4), bias
    results = jax.jit(both_ways(lambda *x: ops.attention(*x[:3], bias=x[3])))(*inputs)
    assert_close(results, jax.jit(both_ways(plain))(*inputs))


def test_a_row_of_huge_biases_keeps_small_gradients_in_float16():
    g, q, k, v = normals(*[(1, 1, 1, 8)] * 2, *[(1, 2048, 1, 8)] * 2, dtype=np.float16)
    inputs = g / 1e4, 0 * q, k * 1e3, v
    _, (dq, *_) = both_ways(lambda *x: ops.attention(*x, bias=np.float32([-1e9])))(*inputs)
    assert_close(dq, reference.attention(*inputs)[1][0], cases.TOLERANCES[jnp.float16])


def test_two_halves_of_the_keys_merge_by_their_log_sum_exps():
    """The first queries see nothing in the second half."""
    causal = np.tril(np.ones((8, 8), bool))

    def merged(q, k, v):
        (one, lse), (other, other_lse) = (
            ops.attention(q, k[:, half], v[:, half], mask=causal[:, half], return_lse=True)
            for half in (slice(4), slice(4, 8))
        )
        share = jnp.exp(other_lse - jnp.logaddexp(lse, other_lse)).mT[..., None]
        return one + share * (other - one)

    inputs = normals(*[(1, 8, 2, 4)] * 4)
    assert_close(jax.jit(both_ways(merged))(*inputs), reference.attention(*inputs, causal=True))


def test_large_scores_do_not_overflow():
    g, q, k, v = normals(*[(1, 300, 1, 8)] * 4)
    assert_close(
        ops.attention(q, k, v, scale=50), reference.attention(g, q, k, v, scale=50)[0], 1e-4
    )


@pytest.mark.parametrize("packed_by", ["segment_ids", "cu_seqlens"])
def test_packed_documents_equal_a_batch_and_build_no_mask(packed_by):
    def packed(q, k, v, ids, ends):
        if packed_by == "segment_ids":
            return ops.attention(q[None], k[None], v[None], causal=True, segment_ids=ids[None])[0]
        return ops.varlen_attention(q, k, v, ends, ends, causal=True)

    qkv = normals(*[(64 * 512, 1, 4)] * 3)
    operands = (*qkv, np.arange(64).repeat(512), np.arange(65) * 512)
    compiled = jax.jit(packed).lower(*operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32768**2 / 100
    out = np.asarray(compiled(*operands))
    for document in (0, 1, 37, 63):
        rows = (None, slice(512 * document, 512 * (document + 1)))
        alone = [x[rows] for x in qkv]
        assert_close(out[rows], reference.attention(alone[0], *alone, causal=True)[0])


def test_tiles_that_no_query_sees_are_never_read():
    """A NaN in a tile that is read would spread, as its weight of zero does not cancel it."""
    g, q, k, v = normals((1, 40, 1, 8), (1, 40, 1, 8), *[(1, 4096, 1, 8)] * 2)
    expected, _ = reference.decode(g, q, k, v, lengths=2000, window=100)
    v[:, :1500] = v[:, 2500:] = np.nan
    assert_close(ops.decode_attention(q, k, v, 2000, window=100), expected)
    kept = abs(np.arange(4096)[None] - 1900) < 200
    expected, _ = reference.attention(g, q, k[:, kept[0]], v[:, kept[0]])
    assert_close(ops.attention(q, k, v, key_mask=kept), expected)


def test_tiles_that_a_mask_hides_are_never_read():
    shown = np.arange(2048) // 256 % 4 == 1
    inputs = normals(*[(1, 40, 1, 8)] * 2, *[(1, 2048, 1, 8)] * 2)
    expected = reference.attention(*inputs, mask=shown)
    inputs[2][:, ~shown] = inputs[3][:, ~shown] = np.nan
    results = jax.jit(both_ways(lambda *qkv: ops.attention(*qkv, mask=shown)))(*inputs)
    assert_close(results, expected)
