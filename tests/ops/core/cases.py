"""The calls that every test of the ops' common promises runs. An op's first is its fullest."""

from tests.ops.core import references
from tests.ops.core.harness import (
    Case,
    Operand,
    constant,
    integers,
    mask,
    positive,
    small,
    spectrum,
)

X, IMAGE, HEADS = "B T C", "B H W C", "B T N 8"
SCALAR = Operand("", lambda rng, shape: 0.75)
NORM, RUNNING = ("4", "4"), (constant("C"), constant("C", positive))
SHORT_WINDOW = constant("5", lambda rng, shape: rng.integers(4, 8, shape) / 8)


def straight_through(x, *_, **__):
    return x


def with_running_statistics_fixed(*operands, **options):
    return references.batch_norm(*operands, **options)[0]


def convolution(op, x, w, **options):
    return Case(op, x, small(w), w.split()[-1], saves=[x], filled="T H W", **options)


def batch_norm(**options):
    surrogate = with_running_statistics_fixed
    return Case("batch_norm", X, "C", "C", *RUNNING, surrogate=surrogate, **options)


def resblock(x, norm1, conv1, *skip, **options):
    operands = x, norm1, (small(conv1), "4"), NORM, (small("3 3 4 4"), None), *skip
    return Case("resblock", *operands, num_groups=2, saves=[x, "B 4"], **options)


CASES = [
    *(Case(op, X, saves=[X]) for op in ("relu", "tanh", "sigmoid", "silu", "gelu", "quick_gelu")),
    Case("gelu", X, approximate=False, saves=[X]),
    Case("leaky_relu", X, negative_slope=SCALAR, saves=[X]),
    Case("elu", X, alpha=SCALAR, saves=[X]),
    Case("swiglu", "B T 2C", saves=["B T 2C"]),
    Case("geglu", "B T 2C", saves=["B T 2C"]),
    Case("geglu", "B 2C", approximate=False, saves=["B 2C"]),
    Case("snake", X, "C", "C", saves=[X]),
    Case("snake", X, "C", saves=[X, "C"]),
    Case("softmax", X, mask=mask("B 1 C"), temperature=0.5, saves=[X]),
    Case("softmax", X, temperature=SCALAR),
    Case("linear", X, "C D", "D", saves=[X]),
    Case("matmul", "B N T C", "1 C D", saves=["B N T C"]),
    Case("matmul", "B 1 T C", "N C D", saves=[X]),
    Case("embedding", "4 C", integers("B T", 0, 4), saves=[]),
    Case("modulate", X, "B C", "C"),
    Case("masked_mean", X, mask=mask("B T"), saves=[]),
    Case("masked_mean", X, saves=["T"]),
    Case("timestep_embedding", "B T", dim=7, max_period=100.0),
    Case("layer_norm", "B T D", "D", "D", eps=0.01, saves=["B T D", "B T"]),
    Case("layer_norm", "B D", None, None, saves=["B D", "B"]),
    Case("rms_norm", X, "C", saves=[X]),
    Case("group_norm", "B H W 2C", "2C", "2C", num_groups=2, eps=0.01, saves=["B H W 2C"]),
    batch_norm(training=True, momentum=0.25, eps=0.01, saves=[X, "C", "C"]),
    batch_norm(training=False),
    Case("l2_norm", X, eps=0.5, saves=[X]),
    Case("l2_normalize", X, eps=2.0),
    Case("softmax_cross_entropy", X, Operand(X, positive), mask=mask(X), saves=[X, X]),
    Case("softmax_cross_entropy", "B T 4", integers("B T", 0, 4), saves=["B T 4"]),
    Case("softmax_cross_entropy", "B T 4", integers("B T", 0, 4), mask=mask("B T 4")),
    Case("softmax_cross_entropy", "B 9", "B 9", mask=mask("B 9"), head_offsets=(1, 4, 4, 8)),
    Case("sigmoid_cross_entropy", X, X, mask=mask(X), pos_weight=Operand("C"), saves=[X, X]),
    Case("mse_loss", X, X, saves=[X]),
    Case("l2_loss", X, X, saves=[X]),
    Case("rope", HEADS, positions=integers("B T", 0, 20), pairing="half", saves=["B T 4"] * 2),
    Case("rope", HEADS, offset=integers("", 1, 9), theta=50, rotary_dim=4, saves=["T 2"] * 2),
    Case("rope_apply", HEADS, constant("T 3"), constant("T 3"), pairing="half", saves=[]),
    Case("mrope", HEADS, integers("B T 3", 0, 20), sections=(1, 2, 1), saves=["B T 4"] * 2),
    Case("mrope", "B T 1 14", integers("T 3", 0, 20), sections=(4, 2, 1), interleaved=True),
    convolution("conv1d", "B T 2C", "3 C 2N", stride=2, padding=2, dilation=2, groups=2),
    convolution("conv2d", IMAGE, "3 2 C N", stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
    convolution("conv2d", "B H W 3", "3 3 1 3", stride=2, padding=1, groups=3),
    convolution("conv2d", "B 2H 2W C", "2 2 C N", stride=2),
    convolution("conv3d", "B N H W 2", "2 1 3 2 N", stride=(1, 2, 1), padding=1),
    convolution("conv_transpose1d", "B T 4", "3 2 6", stride=3, output_padding=2, groups=2),
    convolution("conv_transpose2d", IMAGE, "3 4 C N", stride=2, padding=1, dilation=(2, 1)),
    convolution("conv_transpose2d", IMAGE, "2 3 C N", stride=(2, 3)),
    convolution("causal_conv1d", "B T 3", "4 1 3", groups=3, segment_ids=integers("B T", 0, 2)),
    convolution("causal_conv1d", X, "2 C N", dilation=2, segment_ids=integers("B T", 0, 2)),
    convolution("causal_conv1d", X, "3 C N", stride=2, dilation=2),
    Case("causal_conv1d_update", X, "B 4 C", "3 1 C", "C", dilation=2),
    resblock("B 3 2 2", ("2", "2"), "3 3 2 4", ("1 1 2 4", "4"), shift=Operand("B 4")),
    resblock("B 2 2 4", NORM, "3 3 4 4"),
    Case("resize2d", IMAGE, size=(3, 7), mode="bicubic", cubic_a=-0.75, saves=[], filled="H W"),
    Case("resize2d", IMAGE, size=(1, 30), align_corners=True, saves=[], filled="H W"),
    Case("resize2d", IMAGE, size=(2, 6), mode="nearest", saves=[], filled="H W"),
    Case("resample1d", X, length=8, saves=[], filled="T"),
    Case("convex_upsample", "B N W C", "B N W 9 2 2"),
    Case("avg_pool2x", "B 2N 2W C", saves=[]),
    Case("adaptive_avg_pool2d", IMAGE, size=(3, 5), saves=[]),
    Case("max_pool2d", IMAGE, kernel=3, stride=2, padding=1, saves=["B 2 2 C"], filled="H W"),
    Case("pad2d", "B 4 3 C", padding=((3, 1), (0, 2)), mode="reflect", saves=[]),
    Case("pad2d", IMAGE, padding=(5, 1), mode="edge", saves=[], filled="H W"),
    Case("pad2d", IMAGE, padding=1, saves=[]),
    Case("unfold2d", IMAGE, kernel=(2, 3), stride=(2, 1), padding=1, mode="edge", filled="H W"),
    Case("window_partition", "B 2N 2W C", window=2, saves=[]),
    Case("window_reverse", "B N W 2 2 C", saves=[]),
    Case("stft", "B 13", SHORT_WINDOW, n_fft=8, hop_length=3, normalized=True, saves=[]),
    Case("istft", spectrum("B 5 5"), SHORT_WINDOW, n_fft=8, hop_length=3, length=13, saves=[]),
    Case("vq_encode", X, "D C", surrogate=straight_through, saves=[], filled="D"),
    Case("fsq_quantize", "B T 3", levels=(8, 2, 5), surrogate=straight_through, saves=[]),
    Case("int8_linear", X, integers("C D", -127, 128, "int8"), constant("D"), "D", saves=[]),
    Case("int8_linear", "B 9 C", integers("C D", -127, 128, "int8"), constant("D"), saves=[]),
    Case(
        "lstm",
        *(X, small("C 4N"), small("N 4N"), "4N"),
        initial_state=(Operand("B N"), Operand("B N")),
        saves=[X, "B T 4N", "B T N", "B T N"],
    ),
    Case("lstm", X, small("C 4N"), small("N 4N")),
]
FIRST_CASES = list({case.op: case for case in reversed(CASES)}.values())[::-1]
