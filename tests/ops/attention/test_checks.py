import re

import jax
import numpy as np
import pytest

from brojax import ops


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def qkv(q, k):
    return {"q": zeros(*q), "k": zeros(*k), "v": zeros(*k)}


CACHES = {"k_cache": zeros(2, 5, 2, 8), "v_cache": zeros(2, 5, 2, 8)}
WEIGHTS = {f"w{role}": zeros(8, 8) for role in "qkvo"} | {"num_heads": 2}
TABLES = {"rel_pos_h": zeros(3, 4), "rel_pos_w": zeros(5, 4)}
VALID = {
    "attention": qkv((2, 3, 4, 8), (2, 5, 2, 8)),
    "varlen_attention": qkv((3, 4, 8), (5, 2, 8))
    | {"cu_seqlens_q": np.array([0, 1, 3]), "cu_seqlens_k": np.array([0, 4, 5])},
    "decode_attention": {"q": zeros(2, 3, 4, 8), **CACHES, "lengths": 4},
    "kv_cache_append": {**CACHES, "k": zeros(2, 3, 2, 8), "v": zeros(2, 3, 2, 8), "lengths": 1},
    "multi_head_attention": {"x": zeros(2, 3, 8), **WEIGHTS},
    "rel_pos_attention": qkv(*[(1, 2, 3, 2, 4)] * 2) | TABLES,
    "rel_pos_self_attention": {"x": zeros(2, 3, 8), **WEIGHTS, **TABLES},
    "attention_token_moments": {"weights": zeros(2, 3, 4)},
}
WRONG_VALUES = {
    "attention": [
        ({"q": zeros(3, 4, 8)}, "q has shape [3, 4, 8]; it needs [B, T, H, D]"),
        ({"k": zeros(1, 5, 2, 8)}, "k has shape [1, 5, 2, 8]; it needs [B=2, S, Hkv, D=8]"),
        ({"k": zeros(2, 5, 2, 4)}, "k has shape"),
        ({"v": zeros(2, 4, 2, 8)}, "v has shape"),
        ({"q": zeros(2, 3, 3, 8)}, "k has 2 heads; it needs a number that divides q's 3"),
        (qkv((2, 3, 4, 8), (2, 5, 0, 8)), "k has 0 heads"),
        ({"key_mask": zeros(2, 3)}, "key_mask has shape [2, 3]; it needs [B=2, S=5]"),
        ({"segment_ids": zeros(2, 5, dtype=int)}, "segment_ids has shape"),
        ({"segment_ids": zeros(2, 3, dtype=int)}, "segment_ids is given for 3 queries and 5 keys"),
        ({"bias": zeros(2, 3, 5)}, "bias has shape [2, 3, 5]; it needs to broadcast"),
        ({"mask": zeros(2, 3, 5, dtype=bool)}, "mask has shape [2, 3, 5]; it needs to broadcast"),
        ({"sinks": zeros(2)}, "sinks has shape [2]; it needs [H=4]"),
        ({"alibi_slopes": zeros(2, 4)}, "alibi_slopes has shape [2, 4]; it needs [H=4]"),
        ({"dropout_rate": 1}, "dropout_rate is 1; it needs to be a Python number in [0, 1)"),
        ({"dropout_rate": 0.1, "dropout_key": 0}, "dropout_key is not one key"),
        ({"dropout_rate": 0.1}, "dropout_rate is 0.1; it needs a dropout_key"),
        ({"window": 0}, "window is 0"),
        ({"window": 2.5}, "window is 2.5"),
        ({"window": (2, 0)}, "window is (2, 0)"),
        ({"softcap": 0.0}, "softcap is 0.0"),
        ({"scale": zeros(8)}, "scale has shape [8]"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'"),
    ],
    "varlen_attention": [
        ({"q": zeros(1, 3, 4, 8)}, "q has shape"),
        ({"v": zeros(4, 2, 8)}, "v has shape"),
        ({"q": zeros(3, 3, 8)}, "k has 2 heads"),
        ({"cu_seqlens_k": np.array([0, 5])}, "cu_seqlens_k has shape [2]"),
        ({"cu_seqlens_q": zeros(0, dtype=int)}, "cu_seqlens_q is empty"),
        ({"cu_seqlens_q": np.array([0, 1, 4])}, "cu_seqlens_q holds 4; it needs offsets in [0, 3]"),
        ({"cu_seqlens_k": np.array([-1, 1, 4])}, "cu_seqlens_k holds -1"),
        ({"cu_seqlens_k": np.array([0, 4, 2], np.uint32)}, "cu_seqlens_k falls by 2"),
        ({"max_seqlen_q": 1}, "cu_seqlens_q has a sequence of 2"),
        ({"max_seqlen_k": 3}, "cu_seqlens_k has a sequence of 4"),
        ({"max_seqlen_k": -1}, "max_seqlen_k is -1"),
    ],
    "decode_attention": [
        ({"k_cache": zeros(2, 5, 2, 4)}, "k_cache has shape"),
        ({"v_cache": zeros(2, 6, 2, 8)}, "v_cache has shape"),
        ({"q": zeros(2, 3, 3, 8)}, "k_cache has 2 heads"),
        ({"q": zeros(2, 6, 4, 8)}, "k_cache has 5 slots; it needs room for the 6 new tokens"),
        ({"lengths": np.array([4, 4, 4])}, "lengths has shape [3]"),
        ({"lengths": 2}, "lengths holds 2; it needs values in [3, 5]"),
        ({"lengths": np.array([3, 6])}, "lengths holds 6"),
        ({"key_mask": zeros(2, 4)}, "key_mask has shape"),
        ({"window": 0}, "window is 0"),
        ({"softcap": -1}, "softcap is -1"),
    ],
    "kv_cache_append": [
        ({"k": zeros(2, 3, 1, 8)}, "k has shape"),
        ({"v": zeros(2, 2, 2, 8)}, "v has shape"),
        ({"lengths": 3}, "lengths holds 3; it needs values in [0, 2]"),
        ({"lengths": np.array([0, -1])}, "lengths holds -1"),
    ],
    "multi_head_attention": [
        ({"x": zeros(8)}, "x has shape"),
        ({"context": zeros(3, 5, 8)}, "context has shape"),
        ({"context": zeros(2, 5, 6)}, "wk has shape [8, 8]; it needs [Ec=6, E=8]"),
        *(({f"w{role}": zeros(8, 4)}, f"w{role} has shape") for role in "qkvo"),
        *(({f"b{role}": zeros(4)}, f"b{role} has shape") for role in "qkvo"),
        ({"num_heads": 3}, "num_heads is 3"),
        ({"num_heads": 0}, "num_heads is 0"),
        ({"key_mask": zeros(3)}, "key_mask has shape"),
        ({"query_mask": zeros(2, 4)}, "query_mask has shape"),
        ({"bias": zeros(3, 3, 3)}, "bias has shape"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'"),
    ],
    "rel_pos_attention": [
        ({"q": zeros(1, 6, 2, 4)}, "q has shape"),
        ({"k": zeros(1, 2, 3, 1, 4)}, "k has shape"),
        ({"rel_pos_h": zeros(5, 4)}, "rel_pos_h has shape [5, 4]; it needs [3, 4]"),
        ({"rel_pos_w": zeros(5, 8)}, "rel_pos_w has shape"),
    ],
    "rel_pos_self_attention": [
        ({"x": zeros(6, 8)}, "x has shape"),
        ({"wk": zeros(6, 8)}, "wk has shape"),
        ({"num_heads": 3}, "num_heads is 3"),
        ({"window": 0}, "window is 0"),
        ({"window": 2}, "rel_pos_w has shape [5, 4]; it needs [3, 4]"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'"),
    ],
    "attention_token_moments": [({"weights": zeros(3, 4)}, "weights has shape")],
}
WRONG_TYPES = [
    ("attention", "q", int),
    ("attention", "v", np.float16),
    ("varlen_attention", "k", np.float16),
    ("varlen_attention", "cu_seqlens_q", float),
    ("decode_attention", "v_cache", np.float16),
    ("decode_attention", "lengths", float),
    ("kv_cache_append", "k", np.float16),
    ("multi_head_attention", "wo", int),
    ("rel_pos_attention", "k", np.float16),
    ("rel_pos_attention", "rel_pos_h", int),
    ("attention_token_moments", "weights", bool),
]


@pytest.mark.parametrize("op", VALID)
def test_the_valid_operands_pass(op):
    assert jax.eval_shape(lambda: getattr(ops, op)(**VALID[op])) is not None


@pytest.mark.parametrize(
    ("op", "changes", "message"), [(op, *row) for op, rows in WRONG_VALUES.items() for row in rows]
)
def test_a_wrong_operand_is_named(op, changes, message):
    with pytest.raises(ValueError, match="^" + re.escape(f"{op}: {message}")):
        getattr(ops, op)(**VALID[op] | changes)


@pytest.mark.parametrize(("op", "name", "dtype"), WRONG_TYPES)
def test_a_wrong_dtype_is_named(op, name, dtype):
    with pytest.raises(TypeError, match=f"^{op}: {name} is .*; it needs"):
        getattr(ops, op)(**VALID[op] | {name: np.asarray(VALID[op][name], dtype)})


@pytest.mark.parametrize(("name", "dtype"), [("bias", bool), ("segment_ids", float), ("mask", int)])
def test_one_kind_of_mask_given_as_another_is_refused(name, dtype):
    with pytest.raises(TypeError, match=f"^attention: {name} is"):
        ops.attention(**qkv(*[(3, 3, 1, 8)] * 2), **{name: zeros(3, 3, dtype=dtype)})
