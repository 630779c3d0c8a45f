"""Each kernel against its XLA twin, given the twin's inputs.

They run in float16, whose rounding hides less than bfloat16's, over enough chunks to reuse every
slot of the serial passes.
"""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax.ops._delta_rule import _stages as stages
from brojax.ops._delta_rule import _xla as xla
from tests import gates
from tests.ops.delta_rule.reference import inputs
from tests.support import assert_close

pytestmark = [gates.every_way, pytest.mark.sample]

COUNT, SCALE, TOLERANCE = 7, 0.3, 1e-3


@jax.jit
@jax.default_matmul_precision("highest")
def run_twins(q, k, v, log_decay, beta, state, dout, dstate):
    """Every stage's results, in the kernels' layouts."""
    sliced = xla._split(q, k, v, log_decay, beta)
    chunks = jax.vmap(xla._open)(*sliced)
    last, past = xla._advance_through(sliced, state, lambda _, past: past)
    dout = SCALE * jax.vmap(xla._by_head)(xla._chunked(dout))

    def retreat(dnext, operands):
        dstate, dtarget = stages.retreat(*operands, dnext)
        return dstate, (dnext, dtarget)

    dfirst, (dnext, dtarget) = jax.lax.scan(
        retreat, dstate, (chunks, past.inverse, dout), reverse=True
    )
    grads = jax.vmap(stages.chunk_gradients)(chunks, past.state, past.written, dout, dnext, dtarget)

    def by_token(x):
        return xla._join(x.swapaxes(2, 3), v.shape[1])

    dq, dk, dv, dlog_decay, dbeta = map(by_token, grads)
    dq, dk = (x.sum(2, keepdims=True) for x in (dq, dk))
    rounded = {
        "inverse": jnp.moveaxis(past.inverse, 0, 2),
        "readout": SCALE * jnp.moveaxis(jax.vmap(stages.scores)(chunks) @ past.inverse, 0, 2),
        "states": jnp.moveaxis(past.state, 0, 2).mT,
        "dnext": jnp.moveaxis(dnext, 0, 2).mT,
        "out": SCALE * by_token(jax.vmap(stages.read)(chunks, past.state, past.written)),
    }
    return {name: x.astype(v.dtype) for name, x in rounded.items()} | {
        "last": last.mT,
        "dfirst": dfirst.mT,
        "grads": (dq, dk, dv, dlog_decay[..., 0], dbeta[..., 0]),
    }


@pytest.fixture(scope="module")
def kernels():
    from brojax.pallas import delta_rule

    return delta_rule


@pytest.fixture(scope="module")
def twin(kernels):
    from brojax.ops._delta_rule._pallas import gate_table

    case = inputs(COUNT * stages.CHUNK, dk=128, dv=64, dtype=jnp.float16, decay=0.03)
    case["log_decay"][0, 200, 1] = -np.inf
    twin = SimpleNamespace(**case, **run_twins(**case))
    twin.gates = jax.jit(gate_table)(twin.log_decay, twin.beta)
    twin.operands = kernels.Operands(twin.k, twin.v, twin.gates, twin.inverse, twin.q, twin.readout)
    return twin


def run(way, kernel, *operands):
    return way(functools.partial(kernel, scale=SCALE), *operands)


def test_pairs(way, kernels, twin):
    inverse, readout = run(way, kernels.prepare_pairs, twin.q, twin.k, twin.gates)
    below = np.tril(inverse, -1), np.tril(twin.inverse, -1)  # The ones would hide an error here.
    assert_close((inverse, readout, below[0]), (twin.inverse, twin.readout, below[1]), TOLERANCE)


def test_forward_pass(way, kernels, twin):
    results = run(way, kernels.forward_pass, twin.operands, twin.state.mT)
    assert_close(results, (twin.out, twin.last), TOLERANCE)


def test_backward_passes(way, kernels, twin):
    operands = twin.operands, twin.state.mT, twin.dout, twin.dstate.mT
    results = run(way, kernels.backward_passes, *operands)
    assert_close(results, (twin.states, twin.dnext, twin.dfirst), TOLERANCE)


def test_chunk_gradients(way, kernels, twin):
    head = kernels.Head(
        twin.gates, twin.v, twin.inverse, twin.states, twin.dout, twin.readout, twin.dnext
    )
    *grads, dlog_decay, dbeta = run(way, kernels.chunk_gradients, twin.q, twin.k, head)
    assert_close((*grads, dbeta), (*twin.grads[:3], twin.grads[4]), TOLERANCE)
    assert_close(dlog_decay, twin.grads[3], 4e-3)  # Its terms pass through bfloat16.


def test_step(way, kernels):
    operands = list(inputs(2, dk=128, dv=64, dtype=jnp.float16).values())[:6]
    out, state = run(way, kernels.recur, *operands)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(xla.recur, scale=SCALE))(*operands)
    assert_close(out, expected[0], TOLERANCE)
    assert_close(state, expected[1], 1e-6)
