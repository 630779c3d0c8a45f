"""The kernel that decodes one token of a delta net, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from brojax import ops
from brojax.ops._delta_rule import mix_token
from tests import cards, compiler, gates
from tests.support import MESH_MODES, assert_close, normal

SIZE, EPSILON = 128, 1e-5
kernel = functools.partial(mix_token, epsilon=EPSILON, implementation="pallas")


def operands(batch=2, key_heads=2, heads=4, taps=4, dtype=jnp.float16):
    """The raw decays reach from where softplus is 1e-5 to where it is its argument."""
    channels, seeds = (2 * key_heads + heads) * SIZE, iter(range(9))
    qkv, z, a, b = (
        normal(next(seeds), batch, 1, width, dtype=dtype)
        for width in (channels, heads * SIZE, heads, heads)
    )
    history = normal(next(seeds), batch, taps - 1, channels, dtype=dtype)
    dt_bias = np.resize(np.float32([-12, -2.5, 0.5, 30]), heads)
    log_a = np.resize(np.float32([10, 1, -1, -4]), heads)
    weights = normal(next(seeds), taps, 1, channels, dtype=dtype), dt_bias, log_a
    cache = normal(next(seeds), batch, heads, SIZE, SIZE), history
    return (qkv, z, a, b), cache, (*weights, normal(next(seeds), SIZE, dtype=dtype))


def in_float64(*operands):
    (qkv, z, a, b), (state, history), (taps, dt_bias, log_a, scale) = jax.tree.map(
        lambda x: np.asarray(x, np.float64), operands
    )
    batch, heads = state.shape[:2]
    window = np.concatenate([history, qkv], 1)
    x = (window * taps[:, 0]).sum(1).reshape(batch, -1, SIZE)
    x /= 1 + np.exp(-x)
    qk, v = x[:, :-heads], x[:, -heads:]
    qk = np.repeat(qk / np.sqrt((qk**2).sum(2, keepdims=True) + 1e-6), 2 * heads // qk.shape[1], 1)
    q, k = np.split(qk, 2, 1)
    state = state * np.exp(-np.exp(log_a) * np.logaddexp(a[:, 0] + dt_bias, 0))[..., None, None]
    written = (v - np.einsum("bhk,bhkv->bhv", k, state)) / (1 + np.exp(-b.mT))
    state = state + k[..., None] * written[:, :, None]
    out = np.einsum("bhk,bhkv->bhv", q, state) / np.sqrt(SIZE)
    out *= scale / np.sqrt((out**2).mean(2, keepdims=True) + EPSILON)
    return out.reshape(z.shape) * z / (1 + np.exp(-z)), (state, window[:, 1:])


def assert_right(actual, case):
    (mixed, (state, history)), expected = actual, in_float64(*case)
    assert_close(mixed, expected[0], 4e-4)
    assert_close(state, expected[1][0], 1e-5)
    np.testing.assert_array_equal(history, expected[1][1])


@gates.every_way
@pytest.mark.sample
def test_one_token(way):
    assert_right(way(kernel, *operands()), operands())


@gates.compiled_ways
def test_under_vmap_each_token_gets_its_own_copy_of_a_shared_cache(way):
    tokens, (state, history), weights = operands(key_heads=1, heads=1, taps=2)
    stacked = jax.tree.map(lambda x: x[:, None], tokens)
    actual = way(jax.vmap(kernel, (0, None, None)), stacked, (state[:1], history[:1]), weights)
    shared = state[:1].repeat(2, 0), history[:1].repeat(2, 0)
    assert_right(jax.tree.map(lambda x: x[:, 0], actual), (tokens, shared, weights))


@gates.ways(gates.emulate)
@pytest.mark.parametrize("mode", MESH_MODES)
def test_on_a_mesh(way, mode):
    tokens, cache, weights = case = operands(key_heads=1, heads=1)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    with jax.set_mesh(mesh):
        function = on_each_shard(kernel) if mode == "shard_map" else kernel
        assert_right(way(function, *jax.device_put((tokens, cache), jax.P("data")), weights), case)


def on_each_shard(function):
    return jax.shard_map(
        function, in_specs=(*[jax.P("data")] * 2, jax.P()), out_specs=jax.P("data")
    )


def step(tokens, cache, _):
    x, gate = tokens[1].reshape(len(tokens[1]), 1, -1, SIZE), tokens[2]
    return ops.gated_delta_rule_step(x, x, x, gate, gate, initial_state=cache[0])


@pytest.mark.kernel
@pytest.mark.parametrize(("op", "name"), [(kernel, "delta_net_token"), (step, "delta_rule_step")])
def test_a_kernel_that_overwrites_its_state_lowers_under_transformations(op, name):
    """Only a lowering shows this, since the stand-ins never hand Mosaic the caller's ref."""
    tokens, cache, weights = operands(key_heads=1, heads=1)
    mesh = cards.mesh_of_cards(kind=AxisType.Auto, data=2)
    assert gates.lower(on_each_shard(op), tokens, cache, weights, mesh=mesh) == [name]

    def from_one_cache(tokens, cache):
        each = jax.checkpoint(lambda token: op(token, cache, weights)[0].astype(jnp.float32).sum())
        return jax.lax.map(each, tokens).sum()

    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), tokens)
    assert name in gates.lower(jax.value_and_grad(from_one_cache), stacked, cache)


def test_the_ops_in_a_row_agree_with_the_same_reference():
    case = operands(dtype=jnp.float32)
    assert_close(mix_token(*case, epsilon=EPSILON, implementation="xla"), in_float64(*case), 1e-5)


@pytest.mark.compile
def test_it_compiles():
    """It multiplies a float32 state by vectors, so it has no use for a wgmma."""
    case = operands(batch=1, key_heads=16, heads=32, dtype=jnp.bfloat16)
    (compiled,) = compiler.compile_for_card(kernel, *case).kernels
    compiler.print_row(compiled, "32 value heads")
    assert (compiled.name, compiled.spilled_bytes) == ("delta_net_token", 0)
