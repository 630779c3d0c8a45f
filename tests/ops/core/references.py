"""Each op's definition in NumPy and float64, written for clarity and not for speed."""

import itertools
import math
from fractions import Fraction

import numpy as np


def per_axis(value, rank):
    return np.broadcast_to(value, rank).tolist()


def mean(x, axes):
    return x.sum(axes, keepdims=True) / max(np.prod(np.take(x.shape, axes)), 1)


def plus(y, b):
    return y if b is None else y + b


def relu(x):
    return np.maximum(x, 0)


def tanh(x):
    return np.tanh(x)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu(x, approximate=True):
    if approximate:
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.vectorize(math.erfc, [float])(-x / np.sqrt(2))


def quick_gelu(x):
    return x * sigmoid(1.702 * x)


def leaky_relu(x, negative_slope=0.01):
    return np.where(x > 0, x, negative_slope * x)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def swiglu(x):
    a, b = np.split(x, 2, -1)
    return silu(a) * b


def geglu(x, approximate=True):
    a, b = np.split(x, 2, -1)
    return a * gelu(b, approximate)


def snake(x, alpha, beta=None):
    return x + np.sin(alpha * x) ** 2 / (alpha if beta is None else beta)


def softmax(x, mask=True, temperature=1.0):
    weights = np.exp(x / temperature) * mask
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def linear(x, w, b=None):
    return plus(x @ w, b)


def matmul(a, b):
    return a @ b


def embedding(table, ids):
    return table[ids]


def modulate(x, scale, shift):
    return x * (1 + scale[..., None, :]) + shift[..., None, :]


def masked_mean(x, mask=None):
    kept = np.ones(x.shape[:-1]) if mask is None else mask
    return np.einsum("...tc,...t->...c", x, kept / np.maximum(kept.sum(-1, keepdims=True), 1))


def timestep_embedding(t, dim, max_period=10000.0):
    angles = [t * max_period ** (-j / (dim // 2)) for j in range(dim // 2)]
    return np.stack([*np.cos(angles), *np.sin(angles), 0 * t][:dim], -1)


def standardized(x, axes, eps):
    centred = x - mean(x, axes)
    return centred / np.sqrt(mean(centred**2, axes) + eps)


def layer_norm(x, scale, bias, eps=1e-5):
    return plus(standardized(x, (-1,), eps) * (1 if scale is None else scale), bias)


def rms_norm(x, scale, eps=1e-6):
    return x / np.sqrt(mean(x**2, (-1,)) + eps) * scale


def group_norm(x, scale, bias, num_groups, eps=1e-5):
    groups = [standardized(group, (-3, -2, -1), eps) for group in np.split(x, num_groups, -1)]
    return np.concatenate(groups, -1) * scale + bias


def batch_norm(x, scale, bias, running_mean, running_var, training, momentum=0.1, eps=1e-5):
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if not training or not len(rows):
        y = (x - running_mean) / np.sqrt(running_var + eps)
        return y * scale + bias, running_mean, running_var
    y = (x - rows.mean(0)) / np.sqrt(rows.var(0) + eps)
    running_mean = running_mean + momentum * (rows.mean(0) - running_mean)
    running_var = running_var + momentum * (rows.var(0, ddof=len(rows) > 1) - running_var)
    return y * scale + bias, running_mean, running_var


def l2_norm(x, eps=1e-6):
    return x / np.sqrt((x**2).sum(-1, keepdims=True) + eps)


def l2_normalize(x, eps=1e-12):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)


def softmax_cross_entropy(logits, targets, mask=True, head_offsets=None):
    if targets.dtype.kind == "i":
        targets = targets[..., None] == np.arange(logits.shape[-1])
    mask, loss = np.broadcast_to(mask, logits.shape), 0
    for start, stop in itertools.pairwise(head_offsets or (0, None)):
        z, t, kept = (each[..., start:stop] for each in (logits, targets, mask))
        loss = loss - (t * kept * np.log(np.maximum(softmax(z, kept), 1e-12))).sum(-1)
    return loss


def sigmoid_cross_entropy(z, t, mask=True, pos_weight=1.0):
    terms = pos_weight * t * np.log(sigmoid(z)) + (1 - t) * np.log(sigmoid(-z))
    return -(terms * mask).sum(-1)


def mse_loss(pred, target):
    return ((pred - target) ** 2).sum() / max(pred.size, 1)


def l2_loss(pred, target):
    return (pred - target) ** 2 / 2


def turned(x, factors, pairing):
    """Each pair as a complex number, times its factor."""
    pairs = np.arange(factors.shape[-1])
    a, b = (2 * pairs, 2 * pairs + 1) if pairing == "adjacent" else (pairs, pairs + len(pairs))
    product, y = (x[..., a] + 1j * x[..., b]) * factors[..., None, :], x.copy()
    y[..., a], y[..., b] = product.real, product.imag
    return y


def rope(x, positions=None, offset=0, theta=10000.0, rotary_dim=None, pairing="adjacent"):
    positions = np.arange(x.shape[-3]) if positions is None else positions
    frequencies = np.geomspace(1, 1 / theta, (rotary_dim or x.shape[-1]) // 2, endpoint=False)
    return turned(x, np.exp(1j * np.multiply.outer(positions + offset, frequencies)), pairing)


def rope_apply(x, cos, sin, pairing="adjacent"):
    return turned(x, cos + 1j * sin, pairing)


def mrope(x, positions, sections, theta=10000.0, interleaved=False, pairing="adjacent"):
    def axis(i):
        if interleaved:
            return i % 3 if i < 3 * sections[i % 3] else 0
        return (i >= sections[0]) + (i >= sections[0] + sections[1])

    pairs = sum(sections)
    angles = [positions[..., axis(i)] * theta ** (-i / pairs) for i in range(pairs)]
    return turned(x, np.exp(1j * np.stack(angles, -1)), pairing)


def connections(n_in, n_out, taps, stride, padding, dilation):
    """`[tap, output, input]`, 1 where input `output·stride − padding + tap·dilation` exists."""
    tap, output, source = np.ogrid[:taps, :n_out, :n_in]
    return 1.0 * (source == output * stride - padding + tap * dilation)


def connected(x, w, b, links, groups):
    rank = len(links)
    channel_in, channel_out = np.ogrid[: x.shape[-1], : w.shape[-1]]
    same_group = channel_in * groups // x.shape[-1] == channel_out * groups // w.shape[-1]
    dense = np.concatenate([w] * groups, -2) * same_group
    for axis, link in enumerate(links):  # Each input axis becomes a tap and an output axis.
        at = x.ndim - 1 - rank + axis
        x = np.moveaxis(np.tensordot(x, link, (at, 2)), (-2, -1), (at, at + 1))
    return plus(
        np.tensordot(x, dense, ([*range(-1 - 2 * rank, -1, 2), -1], range(rank + 1))),
        b,
    )


def conv1d(x, w, b=None, stride=1, padding=0, dilation=1, groups=1):
    options = (per_axis(option, w.ndim - 2) for option in (stride, padding, dilation))
    links = [
        connections(n, (n + 2 * p - d * (k - 1) - 1) // s + 1, k, s, p, d)
        for n, k, s, p, d in zip(x.shape[1 - w.ndim : -1], w.shape[:-2], *options, strict=True)
    ]
    return connected(x, w, b, links, groups)


def conv_transpose1d(x, w, b=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    options = (per_axis(each, w.ndim - 2) for each in (stride, padding, output_padding, dilation))
    links = [
        connections((n - 1) * s - 2 * p + d * (k - 1) + e + 1, n, k, s, p, d).mT
        for n, k, s, p, e, d in zip(x.shape[1 - w.ndim : -1], w.shape[:-2], *options, strict=True)
    ]
    return connected(x, w, b, links, groups)


conv2d = conv3d = conv1d
conv_transpose2d = conv_transpose1d


def causal_conv1d(x, w, b=None, stride=1, dilation=1, groups=1, segment_ids=None):
    if segment_ids is None:
        n = x.shape[-2]
        links = connections(n, -(-n // stride), len(w), stride, dilation * (len(w) - 1), dilation)
        return connected(x, w, b, [links], groups)
    y = np.zeros((*x.shape[:-1], w.shape[-1]))
    for row in np.ndindex(x.shape[:-2]):
        runs = np.split(x[row], 1 + np.flatnonzero(np.diff(segment_ids[row])))
        y[row] = np.concatenate([causal_conv1d(run, w, b, 1, dilation, groups) for run in runs])
    return y


def causal_conv1d_update(x, state, w, b=None, dilation=1):
    joined, length = np.concatenate([state, x], -2), x.shape[-2]
    y = sum(joined[..., k * dilation :, :][..., :length, :] * tap for k, tap in enumerate(w))
    return plus(y, b), joined[..., length:, :]


def resblock(x, norm1, conv1, norm2, conv2, skip=None, shift=None, num_groups=32):
    h = conv2d(silu(group_norm(x, *norm1, num_groups)), *conv1, padding=1)
    h = h if shift is None else h + shift[..., None, None, :]
    y = conv2d(silu(group_norm(h, *norm2, num_groups)), *conv2, padding=1)
    return y + (x if skip is None else conv2d(x, *skip))


def resizing(n_in, n_out, mode, align_corners=False, a=-0.5):
    matrix = np.zeros((n_out, n_in))
    for o in range(n_out):
        u = Fraction(2 * o + 1, 2) * n_in / n_out - Fraction(1, 2)
        if align_corners:
            u = Fraction(o * (n_in - 1), max(n_out - 1, 1))
        for tap in range(math.floor(u) - 1, math.floor(u) + 3):
            d = float(abs(u - tap))
            near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
            weights = {"nearest": tap == round(u), "bicubic": near if d < 1 else far}
            matrix[o, min(max(tap, 0), n_in - 1)] += weights.get(mode, max(1 - d, 0))
    return matrix


def on_both_axes(x, size, matrix):
    rows, columns = map(matrix, x.shape[-3:-1], per_axis(size, 2))
    return np.einsum("ih,jw,...hwc->...ijc", rows, columns, x)


def resize2d(x, size, mode="bilinear", align_corners=False, cubic_a=-0.5):
    return on_both_axes(x, size, lambda n, m: resizing(n, m, mode, align_corners, cubic_a))


def resample1d(x, length, mode="linear"):
    return resizing(x.shape[-2], length, mode) @ x


def adaptive_avg_pool2d(x, size):
    def averaging(n_in, n_out):
        o, i = np.ogrid[:n_out, :n_in]
        inside = (np.floor(o * n_in / n_out) <= i) & (i < np.ceil((o + 1) * n_in / n_out))
        return inside / np.maximum(inside.sum(1, keepdims=True), 1)

    return on_both_axes(x, size, averaging)


def avg_pool2x(x):
    return sum(x[..., i::2, j::2, :] for i in (0, 1) for j in (0, 1)) / 4


def pad2d(x, padding, mode="zeros"):
    sides = [per_axis(each, 2) for each in ([padding] * 2 if np.isscalar(padding) else padding)]
    widths = [(0, 0)] * (x.ndim - 3) + [*sides, (0, 0)]
    if mode == "-inf":
        return np.pad(x, widths, constant_values=-np.inf)
    return np.pad(x, widths, "constant" if mode == "zeros" else mode)


def unfold2d(x, kernel, stride=1, padding=0, mode="zeros"):
    kernel, (down, across) = per_axis(kernel, 2), per_axis(stride, 2)
    windows = np.lib.stride_tricks.sliding_window_view(pad2d(x, padding, mode), kernel, (-3, -2))
    windows = windows[..., ::down, ::across, :, :, :]
    return windows.reshape(*windows.shape[:-2], math.prod(kernel)).mT


def max_pool2d(x, kernel, stride=None, padding=0):
    return unfold2d(x, kernel, stride or kernel, padding, "-inf").max(-2)


def convex_upsample(x, logits):
    (height, width), s = x.shape[-3:-1], logits.shape[-1]
    y = np.zeros((*x.shape[:-3], height * s, width * s, x.shape[-1]))
    weights = np.exp(logits) / np.exp(logits).sum(-3, keepdims=True)
    for m, a, b in np.ndindex(9, s, s):
        rows = np.clip(np.arange(height) - 1 + m // 3, 0, height - 1)
        columns = np.clip(np.arange(width) - 1 + m % 3, 0, width - 1)
        y[..., a::s, b::s, :] += weights[..., m, a, b, None] * x[..., rows[:, None], columns, :]
    return y


def window_partition(x, window):
    i, j, a, b = np.ogrid[: x.shape[-3] // window, : x.shape[-2] // window, :window, :window]
    return x[..., i * window + a, j * window + b, :]


def window_reverse(x):
    window = x.shape[-2]
    i, j = np.ogrid[: x.shape[-5] * window, : x.shape[-4] * window]
    return x[..., i // window, j // window, i % window, j % window, :]


def centred(window, n_fft):
    return np.roll(np.pad(window, (0, n_fft - len(window))), (n_fft - len(window)) // 2)


def stft(x, window, n_fft, hop_length, center=True, normalized=False):
    if center:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2, n_fft - n_fft // 2)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[..., ::hop_length, :]
    return np.fft.rfft(frames * centred(window, n_fft), norm="ortho" if normalized else None)


def istft(spec, window, n_fft, hop_length, length, center=True, normalized=False):
    window = centred(window, n_fft)
    frames = np.fft.irfft(spec, n_fft, norm="ortho" if normalized else None) * window
    signal, envelope = np.zeros((*spec.shape[:-2], length + n_fft)), np.zeros(length + n_fft)
    for i in range(spec.shape[-2]):
        signal[..., i * hop_length :][..., :n_fft] += frames[..., i, :]
        envelope[i * hop_length :][:n_fft] += window**2
    signal /= np.where(envelope > 1e-10, envelope, np.inf)
    return signal[..., n_fft // 2 * center :][..., :length]


def vq_encode(x, codebook):
    index = np.linalg.norm(x[..., None, :] - codebook, axis=-1).argmin(-1)
    return codebook[index], index


def fsq_quantize(x, levels):
    half = (np.array(levels) - 1) / 2
    digits = np.floor((np.clip(x, -1, 1) + 1) * half + 0.5).astype(int)
    return digits / half - 1, np.ravel_multi_index(np.moveaxis(digits, -1, 0), levels, order="F")


def int8_linear(x, q, scale, b=None):
    return linear(x, q * scale, b)


def lstm(x, w_ih, w_hh, b=None, initial_state=None):
    h, c = initial_state or np.zeros((2, *x.shape[:-2], len(w_hh)))
    every_h = np.zeros((*x.shape[:-1], len(w_hh)))
    for t in range(x.shape[-2]):
        i, f, u, o = np.split(linear(x[..., t, :], w_ih, b) + h @ w_hh, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(u)
        h = every_h[..., t, :] = sigmoid(o) * np.tanh(c)
    return every_h, (h, c)
