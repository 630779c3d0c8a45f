"""The layers on the plain ops, against Flax's own where it has the same one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from brojax import nn
from tests.ops.core import references
from tests.support import assert_close, normal

X = np.asarray(normal(0, 2, 5, 6, 4))


def build(layer, *args, **options):
    """A layer with every weight drawn at random, and none of its initialisers compiled."""
    graph, state = nnx.split(nnx.eval_shape(lambda: layer(*args, **options, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    drawn = jax.tree.map(lambda x: jnp.asarray(rng.uniform(0.1, 1, x.shape).astype(x.dtype)), state)
    return nnx.merge(graph, drawn)


def call(layer, *args, **options):
    return nnx.jit(lambda layer: layer(*args, **options))(layer)


def weights(layer, *names):
    return [np.asarray(getattr(layer, name)[...], np.float64) for name in names]


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Linear", (4, 3), {}),
        ("RMSNorm", (4,), {"epsilon": 0.1}),
        ("LayerNorm", (4,), {}),
        ("LayerNorm", (4,), {"use_bias": False, "use_scale": False, "epsilon": 0.1}),
        ("GroupNorm", (4, 2), {"epsilon": 0.1}),
        ("BatchNorm", (4,), {}),
        ("BatchNorm", (4,), {"use_running_average": True}),
        ("Conv", (4, 6, (3, 2), 2), {"kernel_dilation": (1, 2), "feature_group_count": 2}),
        ("Conv", (4, 3, 3), {"padding": "VALID", "use_bias": False}),
        ("Conv", (4, 3, (1, 3, 3)), {"padding": (0, (2, 0), 1)}),
    ],
)
def test_the_same_arguments_and_weights_give_what_flax_gives(name, args, options):
    ours, theirs = (build(getattr(library, name), *args, **options) for library in (nn, nnx))
    assert jax.tree.structure(nnx.to_pure_dict(nnx.state(ours))) == jax.tree.structure(
        nnx.to_pure_dict(nnx.state(theirs))
    )
    assert_close(call(ours, X), call(theirs, X))


def test_group_norm_keeps_the_samples_of_a_batch_of_sequences_apart():
    ours, theirs = (build(library.GroupNorm, 4, 2) for library in (nn, nnx))
    assert_close(call(ours, X[0]), call(theirs, X[0]))


@pytest.mark.parametrize(
    ("layer", "args"),
    [
        (nn.Linear, (4, 3)),
        (nn.Embed, (7, 4)),
        (nn.RMSNorm, (4,)),
        (nn.LayerNorm, (4,)),
        (nn.GroupNorm, (4, 2)),
        (nn.BatchNorm, (4,)),
        (nn.GatedMLP, (4, 8)),
        (nn.Conv, (4, 3, (3, 3))),
        (nn.ConvTranspose, (4, 3, (3, 3))),
        (nn.CausalConv, (4, 3, 2)),
        (nn.ResBlock, (4, 2)),
        (nn.LSTM, (4, 3)),
        (nn.Snake, (4,)),
    ],
)
def test_dtype_is_for_computing_and_param_dtype_for_storage(layer, args):
    options = {"num_groups": 2} if layer is nn.ResBlock else {}
    x = np.arange(3) if layer is nn.Embed else X

    def run():
        built = layer(*args, **options, dtype="float16", param_dtype="bfloat16", rngs=nnx.Rngs(0))
        return built(x), nnx.state(built, nnx.Param)

    results, params = jax.eval_shape(run)
    assert {y.dtype.name for y in jax.tree.leaves(results)} == {"float16"}
    assert {p.dtype.name for p in jax.tree.leaves(params)} == {"bfloat16"}


def test_embed_looks_up_and_attends():
    layer = build(nn.Embed, 7, 4)
    (table,) = weights(layer, "embedding")
    assert_close((layer(np.array([6, 0])), layer.attend(X)), (table[[6, 0]], X @ table.T))


def test_a_zero_centred_scale_is_added_to_one_in_float32():
    layer = nn.RMSNorm(4, zero_centered=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert_close(call(layer, X), references.rms_norm(X, 1))
    layer.scale[...] += 2**-10
    assert_close(call(layer, X), references.rms_norm(X, 1 + 2**-10))


def test_a_norm_takes_its_statistics_before_rounding_to_its_dtype():
    layer = nn.RMSNorm(4, dtype=jnp.float16, rngs=nnx.Rngs(0))
    assert_close(call(layer, X * 1e6), references.rms_norm(X, 1), 1e-3)


def test_batch_norm_tracks_statistics_only_in_training():
    layer, rows = nn.BatchNorm(4, momentum=0.75, rngs=nnx.Rngs(0)), X.reshape(-1, 4)
    call(layer, X)
    mean, var = rows.mean(0) / 4, 0.75 + rows.var(0, ddof=1) / 4
    frozen = nnx.view(layer, use_running_average=True)
    layer.eval()
    for each in (frozen, layer):
        assert_close(call(each, X), (X - mean) / np.sqrt(var + 1e-5))
    assert_close(weights(layer, "mean", "var"), [mean, var])


def test_gated_mlp():
    layer = build(nn.GatedMLP, 4, 8)
    gate, up, down = (
        weights(part, "kernel")[0] for part in (layer.gate_proj, layer.up_proj, layer.down_proj)
    )
    assert_close(call(layer, X), (references.silu(X @ gate) * (X @ up)) @ down)


@pytest.mark.parametrize(("taps", "stride"), [(4, 2), (3, 2), (1, 3)])
def test_conv_transpose_with_same_padding_is_the_transpose_of_conv(taps, stride):
    up = build(nn.ConvTranspose, 4, 3, taps, stride, use_bias=False)
    down = build(nnx.Conv, 3, 4, taps, stride, use_bias=False)
    down.kernel[...] = up.kernel[...].mT
    transposed = jax.linear_transpose(down, np.zeros((2, 5, 6 * stride, 3), np.float32))
    assert_close(call(up, X), jax.jit(transposed)(X))


def test_conv_transpose_crops_as_the_op_does():
    layer = build(nn.ConvTranspose, 4, 3, (3, 3), 2, padding=1, output_padding=1)
    expected = references.conv_transpose2d(X, *weights(layer, "kernel", "bias"), 2, 1, 1)
    assert_close(call(layer, X), expected)


@pytest.mark.parametrize(
    ("layer", "stored"), [(nn.Conv, (5, 4, 2, 3)), (nn.ConvTranspose, (4, 5, 2, 3))]
)
def test_kernels_are_stored_as_pytorch_stores_them(layer, stored):
    built = build(layer, 4, 5, (2, 3))
    ((piece,),) = built._on_disk["kernel"]
    assert (piece.name, built.kernel[...].transpose(piece.axes).shape) == ("weight", stored)


def test_causal_conv_whole_packed_and_streaming():
    layer, x = build(nn.CausalConv, 4, 4, 3, feature_group_count=4), X[:, 0]
    kernel, bias = weights(layer, "kernel", "bias")
    ids = np.array([[0, 0, 1, 1, 1, 0], [2] * 6])
    expected = references.causal_conv1d(x, kernel, bias, groups=4, segment_ids=ids)
    assert_close(call(layer, x, segment_ids=ids), expected)

    @nnx.jit
    def stream(layer):
        first, state = layer.extend(layer.init_state(2), x[:, :1])
        return jnp.concatenate([first, layer.extend(state, x[:, 1:])[0]], 1)

    assert_close(stream(layer), references.causal_conv1d(x, kernel, bias, groups=4))


def test_resblock_with_a_condition():
    layer, condition = build(nn.ResBlock, 4, 6, condition_features=3, num_groups=2), X[:, 0, 0, :3]
    norm1, norm2 = (weights(norm, "scale", "bias") for norm in (layer.norm1, layer.norm2))
    conv1, conv2, skip, projection = (
        weights(part, "kernel", "bias")
        for part in (layer.conv1, layer.conv2, layer.conv_shortcut, layer.time_emb_proj)
    )
    shift = references.linear(references.silu(condition), *projection)
    expected = references.resblock(X, norm1, conv1, norm2, conv2, skip, shift, num_groups=2)
    assert_close(call(layer, X, condition), expected)


def test_lstm_and_snake():
    lstm, snake = build(nn.LSTM, 4, 3), build(nn.Snake, 4, use_beta=True)
    state = X[:, :, 0, :3], X[:, :, 1, :3]
    expected = references.lstm(X, *weights(lstm, "kernel", "recurrent_kernel", "bias"), state)
    assert_close(call(lstm, X, initial_state=state), expected)
    assert_close(call(snake, X), references.snake(X, *weights(snake, "alpha", "beta")))


@pytest.mark.parametrize(
    ("message", "use"),
    [
        ("Conv: kernel_size is 0", lambda: build(nn.Conv, 4, 4, 0)),
        ("Conv: kernel_size .* one to three axes", lambda: build(nn.Conv, 4, 4, (1,) * 4)),
        ("Conv: feature_group_count is 2", lambda: build(nn.Conv, 4, 3, 1, feature_group_count=2)),
        ("Conv: padding is 'same'", lambda: build(nn.Conv, 4, 4, 1, padding="same")),
        (r"Conv: x has shape \[4\]", lambda: build(nn.Conv, 4, 4, (1, 1))(X[0, 0, 0])),
        ("extend: strides is 2", lambda: build(nn.CausalConv, 4, 4, 1, 2).extend(X, X)),
        ("GroupNorm: num_groups is 32", lambda: build(nn.GroupNorm, 4)),
        (r"GroupNorm: x has shape \[4\]", lambda: build(nn.GroupNorm, 4, 2)(X[0, 0, 0])),
        ("ResBlock: condition is given", lambda: build(nn.ResBlock, 4, 4, num_groups=2)(X, X)),
    ],
)
def test_misuse_is_refused(message, use):
    with pytest.raises(ValueError, match=message):
        use()
