"""The XLA path of an accelerator: loops of fixed length, bounded tiles and a stated precision."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxprs_in_params

from brojax import ops
from brojax._attention_spec import Band, Longest
from brojax.models.qwen_vl._patches import pack_patches
from brojax.ops._attention import _tiles, _visibility
from brojax.ops._grouped._slots import choose_tiling
from tests import cards
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.ops.attention import cases, reference
from tests.ops.delta_rule.reference import differentiate, inputs, token_by_token, unit
from tests.support import assert_close
from tests.tiny import tiny_model

ONE_CARD = functools.partial(jax.sharding.use_abstract_mesh, cards.mesh_of_cards(data=1))
ENDS = np.array([0, 3, 3, 11, 18, 25], np.int32)


@pytest.fixture(autouse=True)
def on_an_accelerator():
    with cards.tracing_for(), ops.use_implementation("xla"):
        yield


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced_both_ways(function, *shapes, dtype=jnp.bfloat16):
    def run(*operands):
        out, backward = jax.vjp(function, *operands)
        return backward(out)

    operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return list(equations(jax.make_jaxpr(run)(*operands).jaxpr))


def windows(q, k, v, longest=8):
    ends = jnp.asarray(ENDS) + 0  # Traced.
    return ops.varlen_attention(q, k, v, ends, ends, max_seqlen_k=longest)


LONG, GRID = (2, 8192, 8, 64), (1, 64, 64, 2, 64)
PROGRAMS = {
    "attention": (functools.partial(ops.attention, causal=True), LONG, LONG, LONG),
    "decode": (lambda *x: ops.decode_attention(*x, jnp.arange(1, 3)), (2, 1, 8, 64), LONG, LONG),
    "varlen": (windows, *[LONG[1:]] * 3),
    "rel-pos": (ops.rel_pos_attention, GRID, GRID, GRID, (127, 64), (127, 64)),
    "experts": (lambda *x: ops.grouped_matmul(*x, jnp.arange(64)), (4096, 64), (64, 64, 64)),
    "delta rule": (ops.gated_delta_rule, LONG, LONG, LONG, LONG[:3], LONG[:3]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_loop_has_a_fixed_length(name):
    primitives = {equation.primitive.name for equation in traced_both_ways(*PROGRAMS[name])}
    assert "scan" in primitives
    assert not primitives & {"while", "cond"}


def test_only_long_rows_whose_bounds_are_in_doubt_are_walked_by_those_bounds():
    def follows_bounds(op, queries, *more, **options):
        q, k = (jax.ShapeDtypeStruct((1, n, 1, 64), jnp.bfloat16) for n in (queries, 2**15))
        program = jax.make_jaxpr(functools.partial(op, **options))(q, k, k, *more)
        return "while" in {equation.primitive.name for equation in equations(program.jaxpr)}

    assert not follows_bounds(ops.attention, 2**15, causal=True)
    assert follows_bounds(ops.attention, 2**15, segment_ids=np.zeros((1, 2**15), np.int32))
    assert follows_bounds(lambda *x: windows(*(y[0] for y in x), longest=2**15), 2**15)
    assert not follows_bounds(ops.decode_attention, 1, np.array([512]))
    assert follows_bounds(ops.decode_attention, 512, np.array([512]))


def test_the_walk_by_bounds_is_right_on_an_accelerator():
    q, k, v = np.random.default_rng(0).standard_normal((3, 8200, 1, 8), np.float32)
    each = [ops.attention(*(x[None, a:b] for x in (q, k, v)))[0] for a, b in ((3, 11), (18, 25))]
    out = jax.jit(windows)(q, k, v)
    assert_close([out[3:11], out[18:25]], each, 1e-5)


def scores_made(batch, queries, keys, heads, band):
    with ONE_CARD():
        tile = _tiles.large_tile_shape((batch, queries, heads, 64), (batch, keys, heads, 64), band)
    assert batch % tile.batch == heads % tile.key_heads == 0
    assert np.prod(tile) <= 2**26
    return len(_tiles.visits(tile, queries, keys, band)) * tile.queries * tile.keys


@pytest.mark.parametrize(("batch", "heads"), [(2, 32), (509, 7), (512, 128)])
def test_tiles_are_bounded_and_keep_the_savings_of_a_static_band(batch, heads):
    assert scores_made(batch, 8192, 8192, heads, Band(None, 0, 0)) <= 0.63 * 8192**2
    assert scores_made(batch, 8192, 8192, heads, Band(511, 0, 0)) <= 3 * 512 * 8192
    assert scores_made(batch, 1, 2**17, heads, Band(511, 0)) == 512


def test_a_round_of_the_experts_copies_a_bounded_number_of_weights():
    assert choose_tiling(81920, 512, 2**20, for_kernels=False).at_once == 32
    assert choose_tiling(16384, 8, 2**27, for_kernels=False).at_once == 1


@given(st.integers(1, 30), st.integers(1, 30), st.booleans(), st.none() | st.integers(1, 40))
def test_the_band_holds_every_visible_key(queries, keys, causal, window):
    masks = {"causal": causal, "window": window}
    seen = reference.visible_keys(np.empty((1, queries)), np.empty((1, keys)), **masks)[0, 0]
    for start in (None, keys - queries):
        around = functools.partial(_visibility.around, keys=keys, start=start, **masks)
        band = jax.eval_shape(around, np.zeros((1, queries), np.int32)).band
        for query, end in zip(*np.triu_indices(queries), strict=True):
            (visible,) = seen[query : end + 1].any(0).nonzero()
            if visible.size:
                assert np.ptp(visible) < band.extent(query, end + 1 - query, keys)


def in_small_tiles(function, *operands, rows=1):
    """These operands' sizes are this file's own, so no other test meets the ops' traces."""
    with mock.patch.object(
        _tiles, "large_tile_shape", return_value=_tiles.TileShape(rows, 1, 4, 5)
    ):
        return jax.jit(cases.both_ways(function))(*operands)


SMALL = {
    "causal": cases.attention(2, 23, 19, (4, 2), 3, (2, 1, 23, 19), causal=True),
    "window": cases.attention(1, 18, 23, size=3, window=4, key_mask=cases.left_padding([7], 23)),
}


@pytest.mark.parametrize("name", SMALL)
def test_attention_over_several_tiles(name):
    case = SMALL[name]
    assert_close(in_small_tiles(case.function(), *case.inputs()), case.expected(*case.inputs()))


@pytest.mark.parametrize("rows", [1, 2])
def test_slots_that_no_query_sees_may_hold_nan(rows):
    case = cases.decode(np.array([7, 29]), 5, 30 + rows, size=3, window=6)
    g, q, k, v = case.inputs()
    expected = case.expected(g, q, k, v)
    k[0, 7:] = v[0, 7:] = k[1, :19] = v[1, :19] = np.nan
    assert_close(in_small_tiles(case.function(), g, q, k, v, rows=rows), expected)


@pytest.mark.parametrize("longest", [1, Longest(8)], ids=["a wrong hint", "a certain bound"])
def test_packed_sequences_before_padding_that_holds_nan(longest):
    case = cases.varlen(ENDS, ENDS, 31, 31, size=3)
    g, q, k, v = case.inputs()
    expected = case.expected(g, q, k, v)
    q[25:] = k[25:] = v[25:] = np.nan
    assert_close(in_small_tiles(functools.partial(windows, longest=longest), g, q, k, v), expected)


def test_only_a_certain_bound_on_the_lengths_shortens_the_loop():
    def rounds(longest):
        found = traced_both_ways(
            functools.partial(windows, longest=longest), *[(2**13, 32, 64)] * 3
        )
        return max(x.params["length"] for x in found if x.primitive.name == "scan")

    assert 2 * rounds(Longest(64)) < rounds(64)


def test_a_vision_tower_vouches_for_the_length_of_its_windows():
    model = nnx.eval_shape(lambda: tiny_model(CONFIGS["qwen2_5_vl"]))
    arrays = prompts([(6, 10)])
    patches, _ = pack_patches(
        [arrays["pixel_values"]], arrays["image_grid_thw"], model.config.vision
    )
    with mock.patch.object(_visibility, "packed", wraps=_visibility.packed) as packed:
        jax.eval_shape(lambda tower, patches: tower(patches), model.visual, patches)
    assert np.diff(patches.window_ends, prepend=0).max() == 16
    assert [x.kwargs["band"] for x in packed.call_args_list] == [Band(15, 15, 0), Band(start=0)]


def with_rounded_factors(bind):
    """A CPU ignores a product's precision. This keeps the fewest bits that an accelerator may."""

    def rounded(*factors, precision, **options):
        bits = {None: 7, "DEFAULT": 7, "HIGH": 10, "HIGHEST": 23}[precision and precision[0].name]
        wide = factors[0].dtype == jnp.float32
        factors = [lax.reduce_precision(x, 8, bits) if wide else x for x in factors]
        return bind(*factors, precision=precision, **options)

    return rounded


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_the_delta_rule_rounds_no_factor_for_results_finer_than_bfloat16(dtype):
    found = traced_both_ways(*PROGRAMS["delta rule"], dtype=dtype)
    precisions = {x.params["precision"] for x in found if x.primitive.name == "dot_general"}
    assert precisions == {(lax.Precision.HIGHEST,) * 2}


def test_the_delta_rule_states_the_precision_that_similar_keys_need():
    case = inputs(150, heads=1, dk=32, dtype=jnp.bfloat16, decay=1e-3)
    case["k"][:] = unit(case["k"][:, :1].astype(np.float32) + 0.1 * case["k"].astype(np.float32))
    case["beta"] = 0.9 + case["beta"] / 10
    product = lax.dot_general_p
    with mock.patch.object(product, "bind", with_rounded_factors(product.bind)):
        results = differentiate(ops.gated_delta_rule)(**case)
    assert_close(results, token_by_token(**case), 5e-3)
