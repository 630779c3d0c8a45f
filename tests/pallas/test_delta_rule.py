"""The delta rule's kernels, reached through the ops: transformed, lowered and compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from brojax import ops
from tests import gates
from tests.ops.delta_rule.reference import inputs, token_by_token
from tests.support import MESH_MODES, assert_close

BACKWARD = {f"delta_rule_{stage}" for stage in ("pairs", "replay", "reverse", "gradients")}
CHUNKED = BACKWARD | {"delta_rule_forward"}
# The compiler hoists the masks and wgmma addresses out of the loop over a group's heads. The few
# that it spills are read once for each head, outside the inner loop.
SPILL_BUDGET = {"delta_rule_gradients": 128}


def shapes(length, heads, *, batch=1, key_heads=16, dk=128, dv=128, dtype=jnp.bfloat16):
    keys = jax.ShapeDtypeStruct((batch, length, key_heads, dk), dtype)
    gate = jax.ShapeDtypeStruct((batch, length, heads), jnp.float32)
    return keys, keys, jax.ShapeDtypeStruct((batch, length, heads, dv), dtype), gate, gate


def rule(*operands):
    return ops.gated_delta_rule(*operands, implementation="pallas")


def step(*operands):
    return ops.gated_delta_rule_step(*operands, implementation="pallas")


def train(*operands, function=rule):
    results, backward = jax.vjp(function, *operands)
    return results, backward(results)


def train_and_step(*operands):
    return train(*operands), step(*operands)


def assert_near_the_loop(case, results, grads):
    case = case | {"state": 0 * case["state"], "dout": results[0], "dstate": results[1]}
    assert_close((*results, *grads), list(token_by_token(**case).values())[:7], 1e-2)


@pytest.mark.kernel
def test_under_vmap_and_checkpoint():
    case = inputs(20, batch=2, heads=1, dtype=jnp.bfloat16)
    rows = [x[:, None] for x in list(case.values())[:5]]
    stacked = gates.interpret(jax.vmap(lambda *x: train(*x, function=jax.checkpoint(rule))), *rows)
    assert_near_the_loop(case, *jax.tree.map(lambda x: np.asarray(x)[:, 0], stacked))


@pytest.mark.kernel
@pytest.mark.parametrize("mode", MESH_MODES)
def test_on_a_mesh(mode):
    case = inputs(3, batch=2, heads=1, dtype=jnp.bfloat16)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    spec, function = jax.P("data"), train_and_step
    if mode == "shard_map":
        function = jax.shard_map(function, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        operands = jax.device_put(list(case.values())[:5], spec)
        (results, grads), stepped = gates.interpret(function, *operands)
    assert_near_the_loop(case, results, grads)
    assert_close(stepped, results, 1e-2)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "operands",
    [
        shapes(32768, 48),
        shapes(75, 1, key_heads=1, dk=16, dv=8, dtype=jnp.float16),
        shapes(1000, 4, batch=3, key_heads=2, dk=60, dv=96),
        shapes(1, 2, key_heads=1, dk=128, dv=64, dtype=jnp.float16),
    ],
    ids=["48 heads", "tiny heads", "narrow keys", "narrow values"],
)
def test_lowers_for_cuda(operands):
    lowered = gates.lower(train_and_step, *operands)
    assert set(lowered) == CHUNKED | {"delta_rule_step"}


@pytest.mark.kernel
def test_lowers_with_x64_enabled():
    with jax.enable_x64():
        lowered = gates.lower(train_and_step, *shapes(300, 2, key_heads=1, dk=16, dv=8))
    assert set(lowered) == CHUNKED | {"delta_rule_step"}


@pytest.mark.compile
@pytest.mark.parametrize(
    "operands",
    [shapes(8192, 32), shapes(32768, 16), shapes(8192, 48, dtype=jnp.float16)],
    ids=["32 heads", "16 heads", "48 heads in float16"],
)
def test_compiles_to_wgmmas_that_are_not_serialised(operands):
    kernels = gates.compile_for_h100(train, *operands).kernels
    assert {kernel.name for kernel in kernels} == CHUNKED
    for kernel in kernels:
        assert kernel.wgmmas, kernel
        assert not kernel.serialised, kernel
        assert kernel.spilled_bytes <= SPILL_BUDGET.get(kernel.name, 0), kernel


@pytest.mark.compile
def test_the_step_compiles_without_spills():
    (kernel,) = gates.compile_for_h100(step, *shapes(1, 32)).kernels
    assert (kernel.name, kernel.spilled_bytes) == ("delta_rule_step", 0)


@pytest.mark.compile
def test_two_cards_exchange_nothing():
    operands = shapes(256, 2, batch=2, key_heads=1, dk=64, dv=64)
    compiled = gates.compile_for_h100(train, *operands, mesh=gates.h100_mesh(2), spec=jax.P("data"))
    assert {kernel.name for kernel in compiled.kernels} == CHUNKED
    assert not compiled.collectives
