"""Results and gradients against torch, where it has the same op."""

import functools

import jax
import numpy as np
import pytest

from brojax import ops
from tests.support import assert_close

pytestmark = pytest.mark.parity

WINDOW = np.hanning(26)[1:-1].astype(np.float32)


def channels_first(function, x, *others, **options):
    return function(x.movedim(-1, 1), *others, **options).movedim(1, -1)


def convolution(torch, x, w, b, **options):
    function = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    return channels_first(function, x, w.movedim((-1, -2), (0, 1)), b, **options)


def transposed(torch, x, w, b, groups, **options):
    function = getattr(torch.nn.functional, f"conv_transpose{x.ndim - 2}d")
    w = torch.cat([group.movedim((-2, -1), (0, 1)) for group in w.chunk(groups, -1)])
    return channels_first(function, x, w, b, groups=groups, **options)


def causal(torch, x, w, b, **options):
    padded = torch.nn.functional.pad(x, (0, 0, options["dilation"] * (len(w) - 1), 0))
    return convolution(torch, padded, w, b, **options)


def image_op(name, **fixed):
    def run(torch, x, *others, **options):
        return channels_first(getattr(torch.nn.functional, name), x, *others, **fixed)

    return run


def batch_norm(torch, x, scale, bias, training):
    mean, var = torch.full((4,), 0.5), torch.full((4,), 2.0)
    y = channels_first(torch.nn.functional.batch_norm, x, mean, var, scale, bias, training)
    return y, mean, var


def stft(torch, x, **options):
    window = torch.from_numpy(WINDOW)
    return torch.stft(x, window=window, win_length=24, return_complex=True, **options).mT


def istft(torch, spec, **options):
    return torch.istft(spec.mT, window=torch.from_numpy(WINDOW), win_length=24, **options)


def lstm(torch, x, w_ih, w_hh, b, h, c):
    weights = {"weight_ih_l0": w_ih.T, "weight_hh_l0": w_hh.T, "bias_ih_l0": b, "bias_hh_l0": 0 * b}
    layer = torch.nn.LSTM(x.shape[-1], len(w_hh), batch_first=True)
    y, (h, c) = torch.func.functional_call(layer, weights, (x, (h[None], c[None])))
    return y, h[0], c[0]


def case(op, peer, *shapes, ours=None, **options):
    return pytest.param(ours or getattr(ops, op), peer, shapes, options, id=op)


SIGNAL, IMAGE = (2, 11, 4), (2, 7, 9, 4)
SPARSE = {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}
CASES = [
    case("conv1d", convolution, SIGNAL, (3, 2, 6), (6,), **SPARSE),
    case("conv2d", convolution, IMAGE, (3, 2, 2, 6), (6,), **SPARSE | {"stride": (3, 1)}),
    case("conv2d", convolution, IMAGE, (3, 3, 1, 4), (4,), padding=1, groups=4),
    case("conv3d", convolution, (2, 3, 5, 6, 4), (2, 3, 2, 2, 6), (6,), **SPARSE),
    case("conv_transpose1d", transposed, SIGNAL, (3, 2, 6), (6,), output_padding=1, **SPARSE),
    case(
        "conv_transpose2d", transposed, IMAGE, (3, 4, 2, 6), (6,), output_padding=(0, 1), **SPARSE
    ),
    case("conv_transpose2d", transposed, IMAGE, (2, 2, 4, 6), (6,), stride=2, groups=1),
    case("causal_conv1d", causal, SIGNAL, (4, 1, 4), (4,), dilation=2, groups=4),
    case("avg_pool2x", image_op("avg_pool2d", kernel_size=2), (2, 4, 6, 3)),
    case(
        "max_pool2d",
        image_op("max_pool2d", kernel_size=3, stride=2, padding=1),
        IMAGE,
        kernel=3,
        stride=2,
        padding=1,
    ),
    case(
        "adaptive_avg_pool2d",
        image_op("adaptive_avg_pool2d", output_size=(3, 11)),
        IMAGE,
        size=(3, 11),
    ),
    case(
        "pad2d",
        image_op("pad", pad=(3, 4, 1, 2), mode="reflect"),
        IMAGE,
        padding=((1, 2), (3, 4)),
        mode="reflect",
    ),
    *(
        case("resize2d", image_op("interpolate", **options), IMAGE, cubic_a=-0.75, **options)
        for options in (
            {"size": (16, 4), "mode": "bilinear", "align_corners": True},
            {"size": (16, 4), "mode": "bicubic", "align_corners": False},
        )
    ),
    *(
        case(
            "batch_norm",
            batch_norm,
            *(IMAGE, (4,), (4,)),
            ours=functools.partial(
                ops.batch_norm, mean=np.full(4, 0.5, np.float32), var=np.full(4, 2, np.float32)
            ),
            training=training,
        )
        for training in (True, False)
    ),
    *(
        case("stft", stft, (2, 100), ours=functools.partial(ops.stft, window=WINDOW), **options)
        for options in (
            {"n_fft": 32, "hop_length": 8, "normalized": True},
            {"n_fft": 27, "hop_length": 5, "center": False},
        )
    ),
    case(
        "istft",
        istft,
        ("complex", 2, 13, 17),
        ours=functools.partial(ops.istft, window=WINDOW),
        n_fft=32,
        hop_length=8,
        length=100,
    ),
    case(
        "lstm",
        lstm,
        *(SIGNAL, (4, 12), (3, 12), (12,), (2, 3), (2, 3)),
        ours=lambda *operands: ops.lstm(*operands[:4], initial_state=operands[4:]),
    ),
]


def draw(rng, shape):
    if shape[0] == "complex":
        return draw(rng, shape[1:]) + 1j * draw(rng, shape[1:])
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("ours", "peer", "shapes", "options"), CASES)
def test_against_torch(ours, peer, shapes, options):
    import torch

    rng = np.random.default_rng(0)
    operands = [draw(rng, shape) for shape in shapes]
    tensors = [torch.tensor(x, requires_grad=True) for x in operands]
    expected = jax.tree.leaves(peer(torch, *tensors, **options))
    cotangents = [draw(rng, ("complex",) * y.is_complex() + tuple(y.shape)) for y in expected]
    pairs = [(y, torch.tensor(g)) for y, g in zip(expected, cotangents, strict=True)]
    ys, gs = zip(*((y, g) for y, g in pairs if y.requires_grad), strict=True)
    expected_grads = torch.autograd.grad(ys, tensors, gs)

    @jax.jit
    def run(*operands):
        results, backward = jax.vjp(lambda *xs: jax.tree.leaves(ours(*xs, **options)), *operands)
        # For complex values, torch's gradients are the conjugates of JAX's.
        return results, [g.conj() for g in backward([g.conj() for g in cotangents])]

    assert_close(run(*operands), [x.detach().numpy() for x in (*expected, *expected_grads)])
