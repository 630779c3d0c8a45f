"""Flax NNX layers on brojax's ops."""

from brojax.nn._attention import CrossAttention, SelfAttention
from brojax.nn._cache import KVCache
from brojax.nn._convolution import CausalConv, Conv, ConvTranspose
from brojax.nn._delta_net import GatedDeltaNet
from brojax.nn._experts import MixtureOfExperts
from brojax.nn._linear import Embed, Linear
from brojax.nn._lstm import LSTM
from brojax.nn._mlp import GatedMLP
from brojax.nn._norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from brojax.nn._rel_pos_attention import RelPosAttention
from brojax.nn._resblock import ResBlock
from brojax.nn._snake import Snake

__all__ = [
    "LSTM",
    "BatchNorm",
    "CausalConv",
    "Conv",
    "ConvTranspose",
    "CrossAttention",
    "Embed",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupNorm",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "RMSNorm",
    "RelPosAttention",
    "ResBlock",
    "SelfAttention",
    "Snake",
]
