"""A bad operand raises a message that names the op, the operand, what it got and what it needs."""

import re

import numpy as np
import pytest

from brojax import ops


def z(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def bad(op, message, *operands, **options):
    return pytest.param(op, message, operands, options, id=f"{op}: {message}")


def block(message, *, channels=4, **changes):
    norm, conv = (z(4), z(4)), (z(3, 3, 4, 4), None)
    operands = {"x": z(2, 3, 3, channels), "norm1": (z(channels), z(channels)), "norm2": norm}
    operands |= {"conv1": (z(3, 3, channels, 4), None), "conv2": conv, "num_groups": 2}
    return bad("resblock", message, **operands | changes)


X, C, IDS, SEQUENCE = z(2, 4), z(4), z(2, dtype=int), z(5, 4)
IMAGE, KERNEL, HEADS = z(4, 6, 4), z(3, 3, 4, 6), z(3, 2, 8)
FRAMES, SPEC = {"n_fft": 8, "hop_length": 2}, z(6, 5, dtype=np.complex64)
BAD_CALLS = [
    bad("swiglu", "x has shape [3]; it needs an even last axis", z(3)),
    bad("geglu", "x has shape []; it needs [..., C]", z()),
    bad("snake", "beta has shape [3]; it needs [C=4]", X, C, z(3)),
    bad("softmax", "temperature holds 0; it needs to be > 0", X, temperature=0),
    bad("softmax", "mask has shape [3]; it needs to broadcast to [2, 4]", X, mask=z(3)),
    bad("linear", "w has shape [3, 5]; it needs [in=4, out]", X, z(3, 5)),
    bad("matmul", "b has shape [2, 4]; it needs [..., K=4, N]", X, X),
    bad("matmul", "b has shape [3, 1, 1]; it needs batch axes", z(2, 1, 1), z(3, 1, 1)),
    bad("embedding", "ids holds 2; it needs ids in [0, 2)", X, IDS + 2),
    bad("embedding", "ids holds -1", X, IDS - 1),
    bad("embedding", "table has shape [4]", C, IDS),
    bad("modulate", "shift has shape [3, 4]", z(2, 3, 4), X, z(3, 4)),
    bad("masked_mean", "mask has shape [4]", X, mask=C),
    bad("timestep_embedding", "dim is 0; it needs to be >= 1", C, dim=0),
    bad("timestep_embedding", "max_period is 0", C, dim=2, max_period=0),
    bad("layer_norm", "bias has shape [1]; it needs [C=4]", X, C, z(1)),
    bad("rms_norm", "eps is -1", X, C, eps=-1),
    bad("group_norm", "num_groups is 3; it needs to divide the 4", IMAGE, C, C, num_groups=3),
    bad("group_norm", "num_groups is 0", IMAGE, C, C, num_groups=0),
    bad("group_norm", "x has shape [2, 4]; it needs [..., H, W, C]", X, C, C, num_groups=1),
    bad("batch_norm", "var has shape [2]", X, C, C, C, z(2), training=True),
    bad("batch_norm", "momentum is 2", X, C, C, C, C, training=True, momentum=2),
    bad("softmax_cross_entropy", "targets holds 4; it needs to be -100 or in [0, 4)", X, IDS + 4),
    bad("softmax_cross_entropy", "targets holds -1", X, IDS - 1),
    bad("softmax_cross_entropy", "targets has shape [4]", X, z(4, dtype=int)),
    bad("softmax_cross_entropy", "min_prob is -1", X, X, min_prob=-1),
    bad("softmax_cross_entropy", "head_offsets is given with ids", X, IDS, head_offsets=(0, 4)),
    *(
        bad("softmax_cross_entropy", f"head_offsets is {offsets}", X, X, head_offsets=offsets)
        for offsets in [(0,), (3, 2), (-1, 2), (0, 5)]
    ),
    bad("sigmoid_cross_entropy", "targets has shape [4]", X, C),
    bad("mse_loss", "target has shape [2, 1]", X, z(2, 1)),
    bad("rope", "x gives 3 channels to turn; it needs an even number from 2 to 3", z(1, 1, 3)),
    *(bad("rope", f"rotary_dim gives {r}", HEADS, rotary_dim=r) for r in (0, 3, 10)),
    bad("rope", "pairing is 'halves'; it needs to be one of", HEADS, pairing="halves"),
    bad("rope", "offset has shape [2]", HEADS, offset=IDS),
    bad("rope", "theta is 0", HEADS, theta=0),
    bad("rope_apply", "cos gives 10 channels", HEADS, z(3, 5), z(3, 5)),
    bad("rope_apply", "sin has shape [4]", HEADS, z(3, 4), C),
    bad("mrope", "sections is (1, -1, 2)", HEADS, z(3, 3), sections=(1, -1, 2)),
    bad("mrope", "sections is (1, 2)", HEADS, z(3, 3), sections=(1, 2)),
    bad("mrope", "sections gives 12 channels", HEADS, z(3, 3), sections=(2, 2, 2)),
    bad("mrope", "theta is -1", HEADS, z(3, 3), sections=(1, 1, 1), theta=-1),
    bad("conv2d", "groups is 3; it needs to divide the 4 input", IMAGE, KERNEL, groups=3),
    bad("conv2d", "groups is 4; it needs to divide the 6 output", IMAGE, z(1, 1, 1, 6), groups=4),
    bad(
        "conv2d", "w has shape [3, 3, 4, 6]; it needs [kH, kW, in/groups=2", IMAGE, KERNEL, groups=2
    ),
    bad("conv2d", "w has shape [0, 3, 4, 6]; it needs at least one tap", IMAGE, KERNEL[:0]),
    bad("conv2d", "b has shape [4]; it needs [out=6]", IMAGE, KERNEL, C),
    bad("conv2d", "stride is 0; it needs to be an int >= 1, or 2 of them", IMAGE, KERNEL, stride=0),
    bad("conv2d", "stride is (1, 1, 1)", IMAGE, KERNEL, stride=(1, 1, 1)),
    bad("conv2d", "dilation is 1.5", IMAGE, KERNEL, dilation=1.5),
    bad("conv2d", "padding is (0, -1)", IMAGE, KERNEL, padding=(0, -1)),
    bad("conv2d", "padding is SAME", IMAGE, KERNEL, padding="SAME"),
    bad("conv2d", "x has size [4, 6], which gives [0, 2] outputs", IMAGE, KERNEL, dilation=2),
    bad("conv_transpose1d", "output_padding is 2", X, KERNEL[0], stride=2, output_padding=2),
    bad("conv_transpose1d", "output_padding is -1", X, KERNEL[0], output_padding=-1),
    bad("conv_transpose1d", "x has size [2], which gives [0] outputs", X, KERNEL[0], padding=2),
    bad("causal_conv1d", "stride is 2; it needs to be 1", X, KERNEL[0], stride=2, segment_ids=IDS),
    bad("causal_conv1d", "dilation is 0", X, KERNEL[0], dilation=0),
    bad("causal_conv1d", "x has size [0]", X[:0], KERNEL[0], segment_ids=IDS[:0]),
    bad("causal_conv1d_update", "state has shape [5, 4]", X, SEQUENCE, z(3, 1, 4)),
    bad("causal_conv1d_update", "w has shape [3, 4, 6]; it needs [K, 1, C=4]", X, X, KERNEL[0]),
    block("skip is None; it needs to map 2 channels to 4", channels=2),
    block(
        "num_groups is 4; it needs to divide the 2",
        channels=2,
        num_groups=4,
        skip=(z(1, 1, 2, 4), C),
    ),
    block("conv2[0] has shape [1, 1, 4, 4]", conv2=(z(1, 1, 4, 4), C)),
    block("norm1 is a ndarray; it needs to be a pair", norm1=X),
    block("shift has shape [5, 4]", shift=SEQUENCE),
    block("x has shape [0, 3, 4]; it needs at least one pixel", x=z(0, 3, 4)),
    block("eps is -1", eps=-1),
    bad("resize2d", "size is -1", IMAGE, size=-1),
    bad("resize2d", "mode is 'area'", IMAGE, size=2, mode="area"),
    bad("resize2d", "x has shape [0, 6, 4]; it needs something to sample", IMAGE[:0], size=2),
    bad("resample1d", "length is 0", X, length=0),
    bad("resample1d", "mode is 'bicubic'", X, length=2, mode="bicubic"),
    bad("convex_upsample", "logits has shape [4, 6, 9, 2, 3]", IMAGE, z(4, 6, 9, 2, 3)),
    bad("avg_pool2x", "x has shape [3, 6, 4]; it needs an even height and width", IMAGE[:3]),
    bad("adaptive_avg_pool2d", "size is (2, 0)", IMAGE, size=(2, 0)),
    bad("max_pool2d", "kernel is 7; it needs to fit the padded image", IMAGE, kernel=7, padding=1),
    bad("max_pool2d", "padding is -1", IMAGE, kernel=2, padding=-1),
    bad("unfold2d", "kernel is 0", IMAGE, kernel=0),
    bad("unfold2d", "stride is 0", IMAGE, kernel=1, stride=0),
    bad("pad2d", "padding is (1, -1)", IMAGE, padding=((1, -1), 0)),
    bad("pad2d", "padding is (1, 1, 1, 1)", IMAGE, padding=(1, 1, 1, 1)),
    bad("pad2d", "padding is 4; it needs to be below 4", IMAGE, padding=4, mode="reflect"),
    bad("pad2d", "x has shape [0, 6, 4]; it needs an edge", IMAGE[:0], padding=1, mode="edge"),
    bad("pad2d", "mode is 'wrap'", IMAGE, padding=1, mode="wrap"),
    bad("window_partition", "window is 3; it needs to divide the 4 rows", IMAGE, window=3),
    bad("window_partition", "window is 4; it needs to divide the 6 columns", IMAGE, window=4),
    bad("window_reverse", "x has shape [1, 1, 2, 3, 1]", z(1, 1, 2, 3, 1)),
    bad("window_reverse", "x has shape [1, 1, 0, 0, 1]; it needs a window", z(1, 1, 0, 0, 1)),
    *(bad("stft", f"window has {n} samples", z(10), z(n), **FRAMES) for n in (0, 9)),
    bad("stft", "hop_length is 0", z(10), C, n_fft=8, hop_length=0),
    bad("stft", "n_fft is 0", z(10), C, n_fft=0, hop_length=1),
    bad("stft", "x gives 4 samples; it needs at least 5", C, C, **FRAMES),
    bad("stft", "x gives 7 samples; it needs at least 8", z(7), C, center=False, **FRAMES),
    bad("istft", "spec has shape [6, 5]; it needs [..., 7, 5]", SPEC, C, length=12, **FRAMES),
    bad("istft", "length gives 4 samples", SPEC, C, length=4, **FRAMES),
    bad("vq_encode", "codebook is empty", X, X[:0]),
    bad("fsq_quantize", "levels is (2, 2, 2, 1)", X, levels=(2, 2, 2, 1)),
    bad("fsq_quantize", "levels is (2, 2)", X, levels=(2, 2)),
    bad("fsq_quantize", "levels gives 4294967296 codes", X, levels=(256,) * 4),
    bad("quantize_int8", "w has shape []", z()),
    bad("int8_linear", "q is int32; it needs to be int8", X, z(4, 4, dtype=np.int32), C),
    bad("int8_linear", "q is float32; it needs to be int8", X, z(4, 4), C),
    bad("int8_linear", "scale has shape [2]", X, z(4, 4, dtype=np.int8), z(2)),
    bad("lstm", "w_hh has shape [2, 4]; it needs [H, 4H=8]", X, z(4, 4), X),
    bad("lstm", "initial_state is not a pair", X, z(4, 4), z(1, 4), initial_state=z(2, 1)),
    bad("lstm", "initial_state[0] is None", X, z(4, 4), z(1, 4), initial_state=(None, z(1))),
]


@pytest.mark.parametrize(("op", "message", "operands", "options"), BAD_CALLS)
def test_a_bad_call_is_refused(op, message, operands, options):
    with pytest.raises(ValueError, match="^" + re.escape(f"{op}: {message}")):
        getattr(ops, op)(*operands, **options)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("embedding", (X, C), "ids is float32; it needs an integer dtype"),
        ("relu", ([1.0],), "x is a list; it needs to be an array"),
    ],
)
def test_a_wrong_type_is_refused(op, operands, message):
    with pytest.raises(TypeError, match=f"^{op}: {message}"):
        getattr(ops, op)(*operands)
