"""Seeded, drawn geometries and masks, against the same references."""

from hypothesis import given
from hypothesis import strategies as st

from tests.ops.core.harness import Case, assert_correct, constant, integers, mask, spectrum

small = st.integers(1, 3)
seeds = st.integers(0, 2**16)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2), pairs(0, 2), small, st.integers(1, 2))
def test_conv2d(taps, stride, padding, dilation, spare, groups, width):
    axes = zip(taps, padding, dilation, spare, strict=True)
    rows, columns = (max(d * (k - 1) + 1 - 2 * p, 1) + extra for k, p, d, extra in axes)
    x, w = f"1 {rows} {columns} {groups * width}", f"{taps[0]} {taps[1]} {width} {groups * width}"
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    assert_correct(Case("conv2d", x, w, **options))


@given(small, small, small, small, small, st.data())
def test_conv_transpose1d(length, taps, stride, dilation, groups, data):
    uncropped = (length - 1) * stride + dilation * (taps - 1) + 1
    options = {
        "padding": data.draw(st.integers(0, (uncropped - 1) // 2)),
        "output_padding": data.draw(st.integers(0, max(stride, dilation) - 1)),
    }
    x, w = f"B {length} {groups}", f"{taps} 1 {groups * data.draw(st.integers(1, 2))}"
    options |= {"stride": stride, "dilation": dilation, "groups": groups}
    assert_correct(Case("conv_transpose1d", x, w, **options))


@given(st.integers(1, 9), st.integers(1, 5), small, st.sampled_from([1, 2, 4]), seeds)
def test_packed_causal_conv1d(length, taps, dilation, groups, seed):
    options = {"dilation": dilation, "groups": groups, "segment_ids": integers("T", 0, 2)}
    case = Case("causal_conv1d", "T 4", f"{taps} {4 // groups} 4", **options)
    assert_correct(case, {"T": length}, seed=seed)


@given(
    pairs(1, 6), pairs(0, 13), st.sampled_from(["nearest", "bilinear", "bicubic"]), st.booleans()
)
def test_resize2d(source, size, mode, align_corners):
    case = Case("resize2d", "H W 1", size=size, mode=mode, align_corners=align_corners)
    assert_correct(case, dict(zip("HW", source, strict=True)))


@given(pairs(2, 4), pairs(1, 4), pairs(0, 1), pairs(4, 7))
def test_max_pool2d(kernel, stride, padding, size):
    case = Case("max_pool2d", "H W 2", kernel=kernel, stride=stride, padding=padding)
    assert_correct(case, dict(zip("HW", size, strict=True)))


@given(st.integers(1, 9), st.integers(1, 10), st.integers(0, 6), st.booleans(), st.data())
def test_stft_and_istft(n_fft, hop, spare, center, data):
    length = (n_fft // 2 + 1 if center else n_fft) + spare
    frames = 1 + (length if center else spare) // hop
    window = constant(f"{data.draw(st.integers(1, n_fft))}")
    options = {"n_fft": n_fft, "hop_length": hop, "center": center, "normalized": spare % 2 == 1}
    assert_correct(Case("stft", f"{length}", window, **options))
    spec = spectrum(f"{frames} {n_fft // 2 + 1}")
    assert_correct(Case("istft", spec, window, length=length, **options))


def test_stft_of_the_shortest_signal_that_an_odd_n_fft_allows():
    assert_correct(Case("stft", "3", constant("5"), n_fft=5, hop_length=1))
    assert_correct(Case("stft", "1", constant("1"), n_fft=1, hop_length=1))


@given(st.sampled_from(["B T C", "T C", "C", "B 1 C", "T 1", ""]), small, small, seeds)
def test_broadcast_masks(axes, rows, width, seed):
    sizes = {"T": rows, "C": width}
    assert_correct(Case("softmax", "B T C", mask=mask(axes)), sizes, seed=seed)
    loss = Case("softmax_cross_entropy", "B T C", "B T C", mask=mask(axes), head_offsets=(0, 1))
    assert_correct(loss, sizes, seed=seed)
