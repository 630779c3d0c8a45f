"""Each layer against its twin in PyTorch, through `layout="torch"` in both directions."""

import copy
from functools import partial

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file, save_file
from torch import nn as tnn
from transformers import LlamaConfig, SamVisionConfig
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.sam.modeling_sam import SamVisionAttention

import brojax
from brojax import StoredAs, nn
from tests.support import assert_close

pytestmark = pytest.mark.parity

RANDOM = np.random.default_rng(0)
LINE, IMAGE, VOLUME = (RANDOM.normal(size=(2, *s, 4)).astype("f") for s in ([5], [5, 6], [4, 5, 3]))
CONTEXT = RANDOM.normal(size=(2, 3, 6)).astype("f")
CASES = {}


def call(layer, x):
    return layer(x)


def case(name, build, twin, x=LINE, ours=call, theirs=call, rename=None):
    CASES[name] = build, twin, x, ours, theirs, rename


def channels_first(layer, x):
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def first(layer, x):
    return layer(x)[0]


def over_itself(layer, x):
    return layer(x, x, x)[0]


def over_the_context(layer, x):
    return layer(x, *[torch.tensor(CONTEXT)] * 2)[0]


def one_step(cell, x):
    return cell(jax.tree.map(lambda c: c + 1, cell.initialize_carry(x.shape, nnx.Rngs(0))), x)[1]


def one_lstm_step(cell, x):
    return cell(x, (torch.ones(2, 3),) * 2)[0]


for room, name in (nn, "brojax"), (nnx, "flax"):
    case(f"{name}-Linear", partial(room.Linear, 4, 4), tnn.Linear(4, 4))
    case(f"{name}-Embed", partial(room.Embed, 4, 4), tnn.Embedding(4, 4), np.int32([[3, 0, 2]]))
    case(f"{name}-LayerNorm", partial(room.LayerNorm, 4), tnn.LayerNorm(4, eps=1e-6))
    case(f"{name}-RMSNorm", partial(room.RMSNorm, 4), tnn.RMSNorm(4, eps=1e-6))
    build = partial(room.GroupNorm, 4, num_groups=2)
    case(f"{name}-GroupNorm", build, tnn.GroupNorm(2, 4, eps=1e-6), IMAGE, theirs=channels_first)
    build = partial(room.BatchNorm, 4, use_running_average=True)
    case(f"{name}-BatchNorm", build, tnn.BatchNorm2d(4), IMAGE, theirs=channels_first)
    for rank, x in enumerate((LINE, IMAGE, VOLUME), 1):
        taps = (3,) * rank  # All axes are alike, so that only the values tell a wrong order.
        build = partial(room.Conv, 4, 4, taps, padding="VALID")
        twin = getattr(tnn, f"Conv{rank}d")(4, 4, taps)
        case(f"{name}-Conv{rank}d", build, twin, x, theirs=channels_first)
        build = partial(room.ConvTranspose, 4, 4, taps, (2,) * rank, padding="VALID")
        twin = getattr(tnn, f"ConvTranspose{rank}d")(4, 4, taps, 2)
        case(f"{name}-ConvTranspose{rank}d", build, twin, x, theirs=channels_first)
    build = partial(room.Conv, 4, 6, (3, 3), feature_group_count=2)
    twin = tnn.Conv2d(4, 6, 3, padding=1, groups=2)
    case(f"{name}-grouped-Conv", build, twin, IMAGE, theirs=channels_first)

case(
    "brojax-CausalConv",
    partial(nn.CausalConv, 4, 4, 3, feature_group_count=4),
    tnn.Conv1d(4, 4, 3, padding=2, groups=4),
    theirs=lambda layer, x: channels_first(layer, x)[:, :-2],
)
for bias in True, False:
    twin = tnn.LSTM(4, 3, bias=bias, batch_first=True)
    case(f"brojax-LSTM-{bias}", partial(nn.LSTM, 4, 3, use_bias=bias), twin, LINE, first, first)
JOINED = {f"{x}_proj.bias": StoredAs("in_proj_bias", part=i) for i, x in enumerate("qkv")}
JOINED["o_proj"] = "out_proj"
case(
    "brojax-SelfAttention",
    partial(nn.SelfAttention, 4, num_heads=2),
    tnn.MultiheadAttention(4, 2, batch_first=True),
    theirs=over_itself,
    rename=JOINED
    | {f"{x}_proj.weight": StoredAs("in_proj_weight", part=i) for i, x in enumerate("qkv")},
)
case(
    "brojax-CrossAttention",
    partial(nn.CrossAttention, 4, context_features=6, num_heads=2),
    tnn.MultiheadAttention(4, 2, kdim=6, vdim=6, batch_first=True),
    ours=lambda layer, x: layer(x, CONTEXT),
    theirs=over_the_context,
    rename=JOINED | {f"{x}_proj.weight": f"{x}_proj_weight" for x in "qkv"},
)
case(
    "brojax-GatedMLP",
    partial(nn.GatedMLP, 4, 4),
    LlamaMLP(LlamaConfig(hidden_size=4, intermediate_size=4, num_attention_heads=2)),
)
case(
    "brojax-RelPosAttention",
    partial(nn.RelPosAttention, 4, num_heads=2, grid_size=5),
    SamVisionAttention(SamVisionConfig(hidden_size=4, num_attention_heads=2), window_size=5),
    IMAGE[:, :, :5],
    theirs=first,
)

case(
    "flax-ConvTranspose-of-a-Conv",
    partial(nnx.ConvTranspose, 4, 4, (3, 3), padding="VALID", transpose_kernel=True),
    tnn.ConvTranspose2d(4, 4, 3),
    IMAGE,
    theirs=channels_first,
)
twin = tnn.InstanceNorm2d(4, eps=1e-6, affine=True)
case("flax-InstanceNorm", partial(nnx.InstanceNorm, 4), twin, IMAGE, theirs=channels_first)
case("flax-PReLU", lambda rngs: nnx.PReLU(), tnn.PReLU())
case(
    "flax-LinearGeneral",
    partial(nnx.LinearGeneral, (5, 4), (2, 3), axis=(-2, -1)),
    tnn.Linear(20, 6),
    theirs=lambda layer, x: layer(x.flatten(1)).reshape(2, 2, 3),
)
case(
    "flax-Sequential",
    lambda rngs: nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.relu, nn.Linear(3, 2, rngs=rngs)),
    tnn.Sequential(tnn.Linear(4, 3), tnn.ReLU(), tnn.Linear(3, 2)),
)
attention = partial(nnx.MultiHeadAttention, 2, 4, decode=False)
twin = tnn.MultiheadAttention(4, 2, batch_first=True)
case("flax-MultiHeadAttention", attention, twin, theirs=over_itself)
case(
    "flax-MultiHeadAttention-over-a-context",
    partial(attention, in_kv_features=6),
    tnn.MultiheadAttention(4, 2, kdim=6, vdim=6, batch_first=True),
    ours=lambda layer, x: layer(x, CONTEXT),
    theirs=over_the_context,
)


class ThreeProjections(tnn.ModuleDict):
    def forward(self, x):
        q, k, v = (self[name](x).unflatten(-1, (2, 2)).transpose(1, 2) for name in "qkv")
        heads = tnn.functional.scaled_dot_product_attention(q, k, v)
        return self["out_proj"](heads.transpose(1, 2).flatten(2))


case(
    "flax-MultiHeadAttention-from-three-projections",
    attention,
    ThreeProjections({name: tnn.Linear(4, 4) for name in (*"qkv", "out_proj")}),
    rename={f"in_proj_{leaf}": [f"{x}.{leaf}" for x in "qkv"] for leaf in ("weight", "bias")},
)
for cell in nnx.LSTMCell, nnx.OptimizedLSTMCell:
    build = partial(cell, 4, 3)
    case(f"flax-{cell.__name__}", build, tnn.LSTMCell(4, 3), LINE[:, 0], one_step, one_lstm_step)
case(
    "flax-SimpleCell",
    partial(nnx.SimpleCell, 4, 3),
    tnn.RNNCell(4, 3),
    LINE[:, 0],
    one_step,
    lambda cell, x: cell(x, torch.ones(2, 3)),
)


def recurrent(rngs, cell=nnx.LSTMCell):
    return nnx.RNN(cell(4, 3, rngs=rngs), rngs=False)


def from_zero(layer, x):
    return layer(x, rngs=nnx.Rngs(0))


twin = tnn.RNN(4, 3, batch_first=True)
case("flax-RNN", partial(recurrent, cell=nnx.SimpleCell), twin, LINE, from_zero, first)
case(
    "flax-Bidirectional",
    lambda rngs: nnx.Bidirectional(recurrent(rngs), recurrent(rngs), rngs=False),
    tnn.LSTM(4, 3, batch_first=True, bidirectional=True),
    ours=from_zero,
    theirs=first,
)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_layer_and_its_twin_read_each_others_weights(name, tmp_path):
    build, twin, x, ours, theirs, rename = CASES[name]
    torch.manual_seed(0)
    blank, twin = twin.eval(), copy.deepcopy(twin).eval()
    for key, tensor in twin.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if key == "running_var" else -1, 1)
    expected = theirs(twin, torch.tensor(x)).numpy()
    save_file(twin.state_dict(), tmp_path / "theirs")

    layer = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    brojax.load_weights(layer, tmp_path / "theirs", layout="torch", rename=rename)
    assert_close(nnx.jit(ours)(layer, x), expected)

    brojax.save_weights(layer, tmp_path / "ours", layout="torch", rename=rename)
    written = load_file(tmp_path / "ours")
    assert written.keys() == blank.state_dict().keys()  # torch would forgive a missing counter.
    blank.load_state_dict(written, strict=True)
    assert_close(theirs(blank, torch.tensor(x)).numpy(), expected)
