"""Attention. Each op describes its call as a `Visibility` and a `Scoring` for one shared core."""

from brojax.ops._attention._cache import decode_attention, kv_cache_append
from brojax.ops._attention._multi_head import attention_token_moments, multi_head_attention
from brojax.ops._attention._rel_pos import rel_pos_attention, rel_pos_self_attention
from brojax.ops._attention._sequences import attention, varlen_attention

__all__ = [
    "attention",
    "attention_token_moments",
    "decode_attention",
    "kv_cache_append",
    "multi_head_attention",
    "rel_pos_attention",
    "rel_pos_self_attention",
    "varlen_attention",
]
