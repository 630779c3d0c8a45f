"""Each op's forward and written-out backward, against JAX's autodiff of the plain formula.

A formula is written as a JAX user would write it, from `jax.nn`, `jax.lax` and `jax.image`.
The `int8_linear` cases compare that op's forward, on one row, with `linear` in float32.
"""

import functools

import numpy as np

from benchmarks.harness import Case, Contender, jitted

ROWS, IMAGES = ("B", 256, 1024), ("B", 64, 64, 64)

# name: (the shapes of the operands, the options). The op is the part before any colon.
CALLS = {
    "relu": ([ROWS], {}),
    "tanh": ([ROWS], {}),
    "sigmoid": ([ROWS], {}),
    "silu": ([ROWS], {}),
    "gelu": ([ROWS], {}),
    "gelu:exact": ([ROWS], {"approximate": False}),
    "quick_gelu": ([ROWS], {}),
    "leaky_relu": ([ROWS], {}),
    "elu": ([ROWS], {}),
    "swiglu": ([ROWS], {}),
    "geglu": ([ROWS], {}),
    "snake": ([ROWS, (1024,)], {}),
    "softmax": ([ROWS], {}),
    "linear": ([("B", 64, 512), (512, 512), (512,)], {}),
    "matmul": ([("B", 256, 256), ("B", 256, 256)], {}),
    "embedding": ([(8192, 512), ("ids", "B", 256)], {}),
    "masked_mean": ([ROWS], {}),
    "layer_norm": ([ROWS, (1024,), (1024,)], {}),
    "rms_norm": ([ROWS, (1024,)], {}),
    "l2_norm": ([ROWS], {}),
    "group_norm": ([IMAGES, (64,), (64,)], {"num_groups": 8}),
    "batch_norm": ([IMAGES, (64,), (64,), (64,), (64,)], {"training": True}),
    "softmax_cross_entropy": ([("B", 32, 8192), ("ids", "B", 32)], {}),
    "sigmoid_cross_entropy": ([ROWS, ROWS], {}),
    "mse_loss": ([ROWS, ROWS], {}),
    "rope": ([("B", 256, 16, 64)], {"pairing": "half"}),
    "conv1d": ([("B", 256, 128), (5, 128, 128)], {"padding": 2}),
    "conv2d": ([("B", 16, 16, 64), (3, 3, 64, 64)], {"padding": 1}),
    "conv_transpose2d": ([("B", 16, 16, 64), (2, 2, 64, 32)], {"stride": 2}),
    "causal_conv1d:depthwise": ([("B", 256, 256), (4, 1, 256)], {"groups": 256}),
    "resize2d": ([("B", 32, 32, 64)], {"size": 64}),
    "avg_pool2x": ([IMAGES], {}),
    "max_pool2d": ([("B", 32, 32, 64)], {"kernel": 3, "stride": 2, "padding": 1}),
    "pad2d": ([IMAGES], {"padding": 2, "mode": "reflect"}),
    "stft": ([("B", 16384), (512,)], {"n_fft": 512, "hop_length": 128}),
    "lstm": ([("B", 64, 128), (128, 512), (128, 512), (512,)], {}),
}
# How many leading operands are differentiated, where the rest are constants.
VARIED = {"embedding": 1, "softmax_cross_entropy": 1, "batch_norm": 3, "stft": 1}


def plain_formulas():
    import jax
    import jax.numpy as jnp
    from jax import lax, nn

    def standardize(x, axes):
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)

    def group_norm(x, scale, bias):
        groups = standardize(x.reshape(*x.shape[:-1], 8, -1), (1, 2, 4))
        return groups.reshape(x.shape) * scale + bias

    def convolve(x, w, padding, groups=1):
        axes = ("NWC", "WIO", "NWC") if x.ndim == 3 else ("NHWC", "HWIO", "NHWC")
        strides = (1,) * (x.ndim - 2)
        return lax.conv_general_dilated(x, w, strides, padding, None, None, axes, groups)

    def binary_cross_entropy(z, t):
        return (t * nn.softplus(-z) + (1 - t) * nn.softplus(z)).sum(-1)

    def rope(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 10000 ** (-jnp.arange(32) / 32)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def stft(x, window):
        padded = jnp.pad(x, ((0, 0), (256, 256)), "reflect")
        samples = jnp.arange(0, x.shape[1] + 1, 128)[:, None] + jnp.arange(512)
        return jnp.fft.rfft(padded[:, samples] * window)

    def lstm(x, w_ih, w_hh, b):
        def step(state, from_input):
            i, f, u, o = jnp.split(from_input + state[0] @ w_hh, 4, -1)
            c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(u)
            h = nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((len(x), len(w_hh)))
        return lax.scan(step, (zeros, zeros), x.swapaxes(0, 1) @ w_ih + b)[1].swapaxes(0, 1)

    def pool(x, initial, combine, size, padding):
        padding = ((0, 0), padding, padding, (0, 0))
        return lax.reduce_window(x, initial, combine, (1, size, size, 1), (1, 2, 2, 1), padding)

    return {
        **{name: getattr(nn, name) for name in CALLS if hasattr(nn, name)},
        "gelu:exact": functools.partial(nn.gelu, approximate=False),
        "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
        "swiglu": lambda x: nn.silu(x[..., :512]) * x[..., 512:],
        "geglu": lambda x: x[..., :512] * nn.gelu(x[..., 512:]),
        "snake": lambda x, alpha: x + jnp.sin(alpha * x) ** 2 / alpha,
        "linear": lambda x, w, b: x @ w + b,
        "matmul": jnp.matmul,
        "embedding": lambda table, ids: table[ids],
        "masked_mean": lambda x: x.mean(-2),
        "layer_norm": lambda x, scale, bias: standardize(x, -1) * scale + bias,
        "rms_norm": lambda x, scale: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
        "l2_norm": lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6),
        "group_norm": group_norm,
        "batch_norm": lambda x, scale, bias, *_: standardize(x, (0, 1, 2)) * scale + bias,
        "softmax_cross_entropy": lambda z, ids: (
            -jnp.take_along_axis(nn.log_softmax(z), ids[..., None], -1)[..., 0]
        ),
        "sigmoid_cross_entropy": binary_cross_entropy,
        "mse_loss": lambda pred, target: jnp.square(pred - target).mean(),
        "rope": rope,
        "conv1d": lambda x, w: convolve(x, w, "SAME"),
        "conv2d": lambda x, w: convolve(x, w, "SAME"),
        "conv_transpose2d": lambda x, w: lax.conv_transpose(x, w[::-1, ::-1], (2, 2), "VALID"),
        "causal_conv1d:depthwise": lambda x, w: convolve(x, w, ((3, 0),), 256),
        "resize2d": lambda x: jax.image.resize(x, (len(x), 64, 64, 64), "bilinear"),
        "avg_pool2x": lambda x: pool(x, 0.0, lax.add, 2, (0, 0)) / 4,
        "max_pool2d": lambda x: pool(x, -np.inf, lax.max, 3, (1, 1)),
        "pad2d": lambda x: jnp.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0)), "reflect"),
        "stft": stft,
        "lstm": lstm,
    }


def draw(rng, shape, batch):
    sizes = [batch if size == "B" else size for size in shape if size != "ids"]
    if "ids" in shape:
        return rng.integers(0, 8192, sizes, np.int32)
    # Weights are small, so that the recurrence is not chaotic.
    return rng.standard_normal(sizes, np.float32) * np.float32(1 if "B" in shape else 0.05)


def forward_and_backward(function, name, batch):
    import jax

    rng = np.random.default_rng(0)
    operands = [draw(rng, shape, batch) for shape in CALLS[name][0]]
    count = VARIED.get(name, len(operands))

    def first_result(*operands):
        return jax.tree.leaves(function(*operands))[0]

    def both(varied, constant, g):
        y, backward = jax.vjp(lambda *varied: first_result(*varied, *constant), *varied)
        return y, backward(g)

    y = jax.eval_shape(first_result, *operands)
    g = np.asarray(rng.standard_normal(y.shape, np.float32), y.dtype)
    return jitted(both, operands[:count], operands[count:], g)


def written_out(name, batch):
    from brojax import ops

    op = functools.partial(getattr(ops, name.partition(":")[0]), **CALLS[name][1])
    return forward_and_backward(op, name, batch)


def autodiff(name, batch):
    return forward_and_backward(plain_formulas()[name], name, batch)


def one_row_through_layers(int8, shape, layers):
    """As in decoding: each product waits for the last, and the weights outgrow the caches."""
    from brojax import ops

    rng = np.random.default_rng(0)
    q, scale = rng.integers(-127, 128, shape, np.int8), np.full(shape[1], 0.01, np.float32)
    rolled = (np.roll(q, layer) for layer in range(layers))
    weights = [(q, scale) if int8 else (q * scale,) for q in rolled]

    def run(x, weights):
        for weight in weights:
            y = (ops.int8_linear if int8 else ops.linear)(x, *weight)
            x += 1e-3 * y[:, :1]
        return y

    return jitted(run, rng.standard_normal((1, shape[0]), np.float32), weights)


CASES = [
    Case(
        f"ops/{name}",
        [Contender("brojax", written_out), Contender("autodiff", autodiff)],
        size={"name": name, "batch": 32},
        toy={"batch": 1},
    )
    for name in CALLS
] + [
    Case(
        f"int8_linear/{shape[0]}x{shape[1]}",
        [
            Contender("int8", functools.partial(one_row_through_layers, True)),
            Contender("float32", functools.partial(one_row_through_layers, False)),
        ],
        size={"shape": shape, "layers": layers},
        toy={"shape": (16, 32), "layers": 2},
    )
    for shape, layers in [((576, 1536), 30), ((1536, 576), 30), ((576, 49152), 1)]
]
