"""`jax.export` with a symbolic batch, through the ops that choose by their number of rows."""

import jax
import numpy as np
import pytest

from brojax import nn, ops
from tests.support import assert_close, normal
from tests.tiny_hybrids import random_layer


def exported(function, shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(function))(x)


def test_the_experts_serve_any_batch():
    layer = random_layer(nn.MixtureOfExperts, 4, 3, num_experts=3, top_k=2, renormalize=False)
    gate_up, down = (
        np.float64(w[...]) for w in (layer.experts.gate_up_proj, layer.experts.down_proj)
    )
    program = exported(lambda x: layer(x), "batch, 4")
    for rows in (1, 70):
        x = np.asarray(normal(rows, rows, 4))
        weights = np.exp(x @ np.float64(layer.gate.kernel[...]))
        shares = (weights > weights.min(1, keepdims=True)) * weights / weights.sum(1, keepdims=True)
        gate, up = np.split(x @ gate_up, 2, -1)
        each = (gate / (1 + np.exp(-gate)) * up) @ down
        assert_close(program.call(x), np.einsum("te,etc->tc", shares, each))


W = np.ones((2, 2, 4, 4), np.float32)
CALLS = {
    "grouped_matmul": lambda x: ops.grouped_matmul(x[:, 0, 0], W[0], np.array([1, 0])),
    "int8_linear": lambda x: ops.int8_linear(x, W[0, 0].astype(np.int8), W[0, 0, 0]),
    "conv_transpose2d": lambda x: ops.conv_transpose2d(x, W, stride=2),
    "max_pool2d": lambda x: ops.max_pool2d(x, kernel=2),
    "decode_attention": lambda x: ops.decode_attention(x[:, :1], x, x, 2),
    "mse_loss": lambda x: ops.mse_loss(x, 0 * x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_op_and_its_gradient_export(call):
    program = exported(jax.value_and_grad(lambda x: call(x).sum()), "batch, 2, 2, 4")
    assert program.out_avals[1].shape == program.in_avals[0].shape
