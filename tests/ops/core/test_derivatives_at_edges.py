"""Derivatives at saturation, floors and masks; what is refused; and what autodiff keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.derivatives import autodiff, reverse_over_reverse
from tests.support import assert_close, normal, saved_shapes


def f32(*values):
    return np.array(values, np.float32)


def test_the_derivatives_of_sigmoid_cross_entropy_at_zero():
    def loss(z):
        return ops.sigmoid_cross_entropy(z[None], f32(0.3))

    squared, fourth = (lambda z: loss(z) ** 2), autodiff(loss)
    for _ in range(4):
        fourth = jax.jacfwd(fourth)
    found = jax.jit(lambda z: (jax.grad(jax.grad(squared))(z), fourth(z)))(np.float32(0))
    assert_close(found, (2 * 0.2**2 + 2 * np.log(2) / 4, -1 / 8))


KEEP, JUNK = np.array([True, True, False]), f32(0, 0, np.nan)
# A function, a point, and there its gradient and its Hessian times (1, 2, ...).
EDGES = {
    "gelu far out": (ops.gelu, f32(-1e30, 1e30), [0, 1], [0, 0]),
    "elu far out": (ops.elu, f32(-200, 200), [0, 1], [0, 0]),
    "a sure softmax": (lambda x: ops.softmax(x)[0], f32(30, 0), [0, 0], [0, 0]),
    "the log of a masked softmax": (
        lambda x: jnp.log(ops.softmax(x + JUNK, mask=KEEP))[0],
        f32(0, 0, 0),
        [0.5, -0.5, 0],
        [0.25, -0.25, 0],
    ),
    "a temperature beside a masked NaN": (
        lambda t: ops.softmax(JUNK, mask=KEEP, temperature=t[0])[0],
        f32(2),
        [0],
        [0],
    ),
    "a masked NaN in sigmoid_cross_entropy": (
        lambda z: ops.sigmoid_cross_entropy(z + JUNK, JUNK, mask=KEEP),
        f32(0, 0, 0),
        [0.5, 0.5, 0],
        [0.25, 0.5, 0],
    ),
    "a class below min_prob": (
        lambda z: ops.softmax_cross_entropy(z, np.array(2), min_prob=0.5),
        f32(0, 0, -200),
        [0.5, 0.5, -1],
        [-0.25, 0.25, 0],
    ),
    "weights below min_prob": (
        lambda z: ops.softmax_cross_entropy(z, f32(0, 0, 1), min_prob=0.5),
        f32(0, 0, -200),
        [0.5, 0.5, -1],
        [-0.25, 0.25, 0],
    ),
    "a skipped row of NaN": (
        lambda z: ops.softmax_cross_entropy(z + JUNK, np.array(-100)),
        f32(1, 1, 1),
        [0, 0, 0],
        [0, 0, 0],
    ),
}


@pytest.mark.parametrize(("function", "x", "gradient", "product"), EDGES.values(), ids=EDGES)
def test_both_implementations_agree_with_the_formula(function, x, gradient, product):
    def total(x):
        return function(x).sum()

    def both(x, v):
        return [reverse_over_reverse(f, x, v) for f in (total, autodiff(total))]

    for found in jax.jit(both)(x, np.arange(1, 1 + len(x), dtype=np.float32)):
        np.testing.assert_allclose(found, [gradient, product], atol=1e-6)


def test_a_row_whose_target_is_minus_100_has_no_loss():
    logits, targets = f32([0, 0], [np.nan, 1]), np.array([1, -100])
    for loss in (ops.softmax_cross_entropy, jax.jit(ops.softmax_cross_entropy)):
        assert_close(loss(logits, targets), f32(np.log(2), 0))


def test_the_product_for_one_token_has_second_derivatives():
    x, w = normal(0, 1, 1, 256), normal(1, 256, 256)

    def loss(x):
        return jnp.square(ops.linear(x, w)).sum() / 2

    both = jax.jit(lambda x: [reverse_over_reverse(f, x, x)[1] for f in (loss, autodiff(loss))])
    assert_close(both(x), [np.float64(x) @ w @ w.T] * 2)


@pytest.mark.kernel
def test_a_call_that_chose_a_kernel_has_second_derivatives():
    x, w = np.ones((8, 64), jnp.bfloat16), np.eye(64, dtype=np.float32)[None] * 2

    def loss(x):
        y = ops.grouped_matmul(x, w, np.array([8]), implementation="pallas")
        return jnp.square(y).sum() / 2

    assert (jax.jit(lambda x: reverse_over_reverse(loss, x, x)[1])(x) == 4).all()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: jax.jit(jax.jacfwd(f)),
        lambda f: lambda x: jax.linearize(jax.vmap(f), x[None])[1](x[None]),
        lambda f: jax.jit(jax.grad(lambda x: jax.jvp(f, (x,), (f32(1, 1),))[1].sum())),
    ],
    ids=["jvp", "jacfwd under jit", "linearize", "a loss with a jvp"],
)
@pytest.mark.parametrize("name", ["tanh", "softmax"])
def test_forward_mode_without_autodiff_names_the_op_and_the_cure(name, transform):
    with pytest.raises(TypeError, match=rf'^{name}: forward-mode.*use_implementation\("autodiff"'):
        transform(getattr(ops, name))(f32(1, 2))


def test_the_switch_retraces_a_jitted_function():
    x, tanh = f32(0), jax.jit(ops.tanh)
    assert jax.grad(lambda x: tanh(x)[0])(x) == 1
    assert autodiff(jax.jacfwd(tanh))(x) == 1


def test_under_autodiff_the_loss_keeps_no_logits_and_the_delta_rule_no_pairs():
    x, w, targets = np.ones((1024, 2), np.float32), np.ones((2, 64), np.float32), np.ones(1024, int)
    loss = functools.partial(ops.linear_cross_entropy, targets=targets)
    assert max(map(np.prod, saved_shapes(autodiff(loss), x, w))) <= x.size
    heads, gates = x.reshape(1, -1, 1, 2), x[None, :, :1]
    saved = saved_shapes(autodiff(ops.gated_delta_rule), heads, heads, heads, gates, gates)
    assert max(map(np.prod, saved)) <= 2 * x.size
