"""How each layer's twin in PyTorch names and holds its weights.

A key with dots describes a weight of an inner layer, and an empty layout one that is not stored.
"""

import functools
import math
from typing import Any

from flax import nnx

from brojax.checkpoint._tensors import Stored, is_float
from brojax.nn import LSTM, BatchNorm
from brojax.nn._layout import Layout, OnDisk, Piece, stored_as

_COUNTER = Piece("num_batches_tracked", role="counter")


def is_bookkeeping(tensor: Stored) -> bool:
    """Whether it is a counter or a table that PyTorch's models store, but never learn."""
    name, shape = f".{tensor.name}", tensor.shape
    if name.endswith((".num_batches_tracked", ".position_ids")):
        return not is_float(tensor.dtype) or len(shape) < 2 or shape[0] == 1
    if name.endswith((".attn.bias", ".attention.bias")):  # A causal mask.
        return len(shape) == 4 and shape[:3] == (1, 1, shape[3])
    return name.endswith((".masked_bias", ".rotary_emb.inv_freq"))


@functools.singledispatch
def in_torch(layer: Any) -> OnDisk:
    """brojax's layers say it themselves. Any other weight is stored as it is held."""
    is_flaxs = type(layer).__module__.startswith("flax.nnx.nn.")
    if is_flaxs and not nnx.state(layer, nnx.Param):  # At most a table that it has computed.
        return dict.fromkeys(vars(layer), ((),))
    return getattr(layer, "_on_disk", {})


@in_torch.register
def _linear(layer: nnx.Linear) -> OnDisk:
    return {"kernel": stored_as("weight", axes=(1, 0))}


@in_torch.register
def _linear_general(layer: nnx.LinearGeneral) -> OnDisk:
    if layer.batch_axis:
        return {}  # It has no twin.
    inputs, rank = len(layer.in_features), len(layer.in_features + layer.out_features)
    shape = math.prod(layer.out_features), math.prod(layer.in_features)
    return {
        "kernel": stored_as("weight", axes=(*range(inputs, rank), *range(inputs)), shape=shape),
        "bias": stored_as("bias", shape=shape[:1]),
    }


@in_torch.register
def _conv(layer: nnx.Conv) -> OnDisk:
    rank = len(layer.kernel_size)
    return {"kernel": stored_as("weight", axes=(rank + 1, rank, *range(rank)))}


@in_torch.register
def _conv_transpose(layer: nnx.ConvTranspose) -> OnDisk:
    rank = len(layer.kernel_size)
    taps = tuple(range(rank))
    if layer.transpose_kernel:
        return {"kernel": stored_as("weight", axes=(rank + 1, rank, *taps))}
    return {"kernel": ((Piece("weight", (rank, rank + 1, *taps), flip=taps),),)}


@in_torch.register
def _embed(layer: nnx.Embed) -> OnDisk:
    return {"embedding": stored_as("weight")}


@in_torch.register
def _norm(layer: nnx.LayerNorm | nnx.RMSNorm | nnx.GroupNorm | nnx.InstanceNorm) -> OnDisk:
    return {"scale": stored_as("weight")}


@in_torch.register
def _batch_norm(layer: BatchNorm | nnx.BatchNorm) -> OnDisk:
    return BatchNorm._on_disk | {"var": ((Piece("running_var"), _COUNTER),)}


@in_torch.register
def _prelu(layer: nnx.PReLU) -> OnDisk:
    return {"negative_slope": stored_as("weight", shape=(layer.negative_slope.size,))}


@in_torch.register
def _attention(layer: nnx.MultiHeadAttention) -> OnDisk:
    def piece(inner: str, leaf: str, name: str, *order: int) -> tuple[Layout, ...]:
        ((found,),) = _linear_general(getattr(layer, inner))[leaf]
        return ((found._replace(name=name, order=order),),)

    on_disk = {
        "out.kernel": piece("out", "kernel", "out_proj.weight"),
        "out.bias": piece("out", "bias", "out_proj.bias"),
    }
    for i, inner in enumerate(("query", "key", "value")):
        on_disk[f"{inner}.bias"] = piece(inner, "bias", "in_proj_bias", i)
        on_disk[f"{inner}.kernel"] = (
            piece(inner, "kernel", "in_proj_weight", i)
            if layer.in_kv_features == layer.in_features
            else piece(inner, "kernel", f"{inner[0]}_proj_weight")
        )
    return on_disk


def _recurrent(kernel: str, recurrent: str, bias: str, *order: int) -> OnDisk:
    """PyTorch's cells have two biases, of which only the sum counts."""
    biases = Piece("bias_ih", order=order), Piece("bias_hh", order=order, role="addend")
    return {
        kernel: ((Piece("weight_ih", (1, 0), order=order),),),
        recurrent: ((Piece("weight_hh", (1, 0), order=order),),),
        bias: (biases,),
    }


def _nested(on_disk: OnDisk, path: str, suffix: str) -> OnDisk:
    return {
        path + key: tuple(tuple(p._replace(name=p.name + suffix) for p in x) for x in layouts)
        for key, layouts in on_disk.items()
    }


@in_torch.register
def _lstm(layer: LSTM) -> OnDisk:
    return _nested(_recurrent("kernel", "recurrent_kernel", "bias"), "", "_l0")


@in_torch.register
def _lstm_cell(layer: nnx.LSTMCell) -> OnDisk:
    on_disk: OnDisk = {}
    for i, (x, h) in enumerate((("ii", "hi"), ("if_", "hf"), ("ig", "hg"), ("io", "ho"))):
        on_disk |= _recurrent(f"{x}.kernel", f"{h}.kernel", f"{h}.bias", i)
    return on_disk


@in_torch.register
def _optimized_lstm_cell(layer: nnx.OptimizedLSTMCell) -> OnDisk:
    return _recurrent("dense_i.kernel", "dense_h.kernel", "dense_h.bias")


@in_torch.register
def _simple_cell(layer: nnx.SimpleCell) -> OnDisk:
    return _recurrent("dense_i.kernel", "dense_h.kernel", "dense_i.bias")


@in_torch.register
def _rnn(layer: nnx.RNN) -> OnDisk:
    return _nested(in_torch(layer.cell), "cell.", "_l0")


@in_torch.register
def _bidirectional(layer: nnx.Bidirectional) -> OnDisk:
    forward = _nested(in_torch(layer.forward_rnn), "forward_rnn.", "")
    return forward | _nested(in_torch(layer.backward_rnn), "backward_rnn.", "_reverse")
