"""Ties, extremes and masks: the inputs at which a formula and its obvious code part ways."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brojax import ops
from tests.ops.core import references
from tests.support import assert_close, normal, relative_error


def f32(values):
    return np.array(values, np.float32)


def result_and_gradient(op, x, *others, **options):
    """The first result, and the gradient of its sum with respect to x."""

    def total(x):
        y = jax.tree.leaves(op(x, *others, **options))[0]
        return y.sum(), y

    return jax.jit(jax.grad(total, has_aux=True))(x)[::-1]


@pytest.mark.parametrize(
    ("op", "slope"),
    [(ops.relu, 0), (ops.leaky_relu, 0.01), (functools.partial(ops.elu, alpha=0.5), 0.5)],
)
def test_the_slope_at_zero_is_that_of_the_negative_side(op, slope):
    assert result_and_gradient(op, f32(0))[1] == f32(slope)


@pytest.mark.parametrize(
    "op", [ops.silu, ops.gelu, functools.partial(ops.gelu, approximate=False), ops.quick_gelu]
)
def test_gates_saturate_without_overflow(op):
    x = f32([-1e30, -200, 200, 1e30])
    np.testing.assert_allclose(result_and_gradient(op, x), [np.maximum(x, 0), x > 0], atol=1e-30)


def test_snake_floors_its_divisor():
    y = ops.snake(f32([1, 1, 1]), f32([1, 1, 0]), f32([0, -1e-12, 0]))
    np.testing.assert_allclose(y, 1 + np.sin(1) ** 2 * f32([1e9, -1e9, 0]), rtol=1e-6)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, mask: ops.softmax(x, mask=mask) ** 2,
        lambda x, mask: ops.masked_mean(x[..., None], mask=mask),
        lambda x, mask: ops.softmax_cross_entropy(x, x, mask=mask, min_prob=0),
        lambda x, mask: ops.softmax_cross_entropy(x, np.array([0, 1]), mask=mask),
        lambda x, mask: ops.sigmoid_cross_entropy(x, x, mask=mask),
    ],
)
def test_masked_entries_take_no_part_whatever_they_hold(op):
    mask = f32([[0.5, 1, 0.49], [0, 0, 0]])
    y, dx = result_and_gradient(op, f32([[1, 2, np.nan], [np.inf, -np.inf, np.nan]]), mask)
    assert_close((y, dx), result_and_gradient(op, f32([[1, 2, 0], [0, 0, 0]]), mask >= 0.5), 0)
    assert dx[0, :2].all()
    assert not y[1].any()
    assert not dx[mask < 0.5].any()


@pytest.mark.parametrize("target", [np.array(1), f32([0, 1])], ids=["id", "weights"])
@pytest.mark.parametrize(("min_prob", "loss"), [(1e-12, 27.631021), (0, 1000)])
def test_the_floor_caps_the_loss_but_not_the_gradient(target, min_prob, loss):
    y, dx = result_and_gradient(ops.softmax_cross_entropy, f32([1e3, 0]), target, min_prob=min_prob)
    assert_close((y, dx), (loss, f32([1, -1])))


def test_sigmoid_cross_entropy_does_not_overflow():
    y, dz = result_and_gradient(ops.sigmoid_cross_entropy, f32([1e4, -1e4]), np.array([0, 1]))
    assert_close((y, dz), (2e4, f32([1, -1])))


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_traced_id_out_of_range_gives_nan(bad):
    table, ids = np.ones((3, 3), np.float32), np.array([0, bad, 2])
    assert np.isnan(jax.jit(ops.softmax_cross_entropy)(table, ids)).tolist() == [0, 1, 0]
    rows, backward = jax.vjp(jax.jit(ops.embedding), table, ids)
    assert np.isnan(rows).all(-1).tolist() == [0, 1, 0]
    assert (backward(table)[0][:, 0]).tolist() == [1, 0, 1]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (lambda table, x: ops.embedding(table, np.zeros(len(x), int)), (1, 1)),
        (lambda w, x: ops.linear(x, w), (1, 1)),
        (lambda w, x: ops.conv1d(jnp.tile(x, 2), w), (1, 2, 1)),
        (lambda w, x: ops.causal_conv1d(x, w), (1, 1, 1)),
        (lambda bias, x: ops.layer_norm(x, None, bias), (1,)),
        (lambda pixel, x: ops.pad2d(pixel, padding=((0, 4095), 0), mode="edge"), (1, 1, 1)),
        (lambda pixel, x: ops.resize2d(pixel, size=64), (1, 1, 1)),
    ],
)
def test_gradients_are_summed_in_float32(op, shape, dtype):
    _, grad = result_and_gradient(op, np.ones(shape, dtype), np.ones((4096, 1), dtype))
    assert (grad == 4096).all()


def test_norms_survive_a_large_mean_and_float16_squares():
    x = np.asarray(normal(0, 2, 2, 8), np.float64)
    offset, loud = f32(x + 1000), (x * 1000).astype(np.float16)
    expected = references.layer_norm(offset.astype(np.float64), None, None)
    assert_close(ops.layer_norm(offset, None, None), expected, 2e-4)
    assert_close(ops.rms_norm(loud, None), references.rms_norm(x, 1), 1e-3)


def test_l2_normalize_has_a_gradient_at_zero():
    y, dx = result_and_gradient(ops.l2_normalize, f32([0, 0]), eps=0.25)
    assert (y.tolist(), dx.tolist()) == ([0, 0], [4, 4])


def test_nearest_rounds_half_to_even_and_copies_any_value():
    x = f32([-np.inf, 1, 2, 3, 4, np.nan])[:, None]
    assert ops.resample1d(x, length=3, mode="nearest")[:, 0].tolist() == [-np.inf, 2, 4]
    assert ops.resample1d(x[1:4], length=1, mode="nearest").item() == 2
    assert ops.resize2d(x[:, None], size=(11, 1), mode="nearest", align_corners=True)[3] == 2


@pytest.mark.parametrize("value", [1, -np.inf])
def test_max_pool2d_gives_the_gradient_to_the_first_maximum(value):
    x = np.full((2, 2, 1), value, np.float32)
    _, dx = result_and_gradient(ops.max_pool2d, x, kernel=3, stride=1, padding=1)
    assert dx.ravel().tolist() == [4, 0, 0, 0]
    _, dx = result_and_gradient(ops.max_pool2d, f32([[0, 1], [1, 0]])[..., None], kernel=2)
    assert dx.ravel().tolist() == [0, 1, 0, 0]


def test_streaming_equals_one_causal_convolution():
    x, w = normal(0, 2, 9, 3), normal(1, 3, 1, 3)
    state, pieces = np.zeros((2, 4, 3), np.float32), []
    for piece in np.split(x, [1, 1, 7], axis=1):
        y, state = jax.jit(functools.partial(ops.causal_conv1d_update, dilation=2))(piece, state, w)
        pieces.append(y)
    expected = references.causal_conv1d(np.asarray(x), np.asarray(w), dilation=2, groups=3)
    assert_close(np.concatenate(pieces, 1), expected)


def test_a_long_depthwise_kernel():
    x, w = np.asarray(normal(0, 80, 2)), np.asarray(normal(1, 70, 1, 2))
    assert_close(ops.causal_conv1d(x, w, groups=2), references.causal_conv1d(x, w, groups=2))


@pytest.mark.parametrize(("n_fft", "hop_length"), [(512, 128), (75, 20)])
def test_istft_gives_the_signal_back(n_fft, hop_length):
    x, window = normal(0, 2, 4001), f32(np.hanning(n_fft))
    options = {"n_fft": n_fft, "hop_length": hop_length}
    both = jax.jit(
        lambda x: ops.istft(ops.stft(x, window, **options), window, length=4001, **options)
    )
    assert_close(both(x), x)


def test_vq_encode_breaks_ties_low_and_works_far_from_the_origin():
    codebook = 1e4 + f32([[3], [1], [-1], [1]])
    assert ops.vq_encode(1e4 + f32([[0], [-0.1], [2], [1.9]]), codebook)[1].tolist() == [1, 2, 0, 1]


def test_fsq_rounds_halves_up():
    y, index = ops.fsq_quantize(f32([-0.5, 0.5]), levels=(3, 3))
    assert (y.tolist(), index) == ([0, 1], 1 + 3 * 2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_quantize_int8_rounds_halves_to_even_for_each_output_channel(dtype):
    w = np.array([[127, 0, -254], [2.5, 0, 3], [-3.5, 0, 100]], dtype)
    q, scale = jax.jit(ops.quantize_int8)(w)
    assert (q.dtype, q.tolist()) == (np.int8, [[127, 0, -127], [2, 0, 2], [-4, 0, 50]])
    assert (scale.dtype, scale.tolist()) == (np.float32, [1, 0, 2])
    assert ops.quantize_int8(w[:0])[1].tolist() == [0, 0, 0]


def test_int8_linear_on_few_rows_is_as_accurate_as_float32():
    rng = np.random.default_rng(0)
    x = f32(rng.standard_normal((4, 576)) * [[1e-30], [1], [1e30], [1]])
    x[3, 0] = 1e4
    q = rng.integers(-128, 128, (576, 64), np.int8)
    run = jax.jit(lambda x: ops.int8_linear(x, q, np.ones(64, np.float32)))
    for actual, expected in zip(run(x), x.astype(np.float64) @ q, strict=True):
        assert relative_error(np.float64(actual) / expected.std(), expected / expected.std()) < 3e-7
    x[0], x[1, 5] = 0, np.nan
    assert not run(x)[0].any()
    assert np.isnan(run(x)[1]).all()


def test_an_array_of_paddings_has_one_for_each_axis():
    pad = functools.partial(ops.pad2d, padding=np.array([1, 2]))
    assert jax.eval_shape(pad, np.zeros((3, 3, 1), np.float32)).shape == (5, 7, 1)
