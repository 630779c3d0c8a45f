"""Checks a tokenizer's arrays on the host, where a bad id can still raise."""

from typing import Any

import numpy as np

from brojax.ops._checks import Checks
from brojax.ops._losses import IGNORED


def prepare_text(
    arrays: dict[str, Any], vocab_size: int, pad_id: int | None, pad_to: int | None
) -> dict[str, np.ndarray]:
    """Check `input_ids` and its companions, and pad them on the right to `pad_to` tokens."""
    pad_id = pad_id if pad_id is not None and 0 <= pad_id < vocab_size else 0
    fills = {"input_ids": pad_id, "attention_mask": 0, "labels": IGNORED, "segment_ids": -1}
    batch = {name: _as_array(name, value) for name, value in arrays.items() if value is not None}
    batch.pop("token_type_ids", None)  # Some tokenizers emit these, and no decoder reads them.
    if "input_ids" not in batch or batch.keys() - fills.keys():
        raise TypeError(
            f"prepare got {', '.join(batch) or 'no array'}; this model takes input_ids, and "
            "optionally attention_mask, labels and segment_ids"
        )

    check = Checks("prepare")
    for name, array in batch.items():
        check.shape(name, array, "B T")
        check.require(array.size, name, "is empty", "at least one token")
        if name != "attention_mask":
            check.integers(name, array)

    def known(ids: np.ndarray) -> np.ndarray:
        return (ids >= 0) & (ids < vocab_size)

    vocabulary = f"in the vocabulary, [0, {vocab_size})"
    rules = {
        "input_ids": (known, f"ids {vocabulary}"),
        "labels": (lambda ids: known(ids) | (ids == IGNORED), f"{IGNORED} or ids {vocabulary}"),
        "attention_mask": (lambda mask: (mask == 0) | (mask == 1), "only 0 and 1"),
        "segment_ids": (lambda ids: ids == ids.astype(np.int32), "ids that fit 32 bits"),
    }
    for name, array in batch.items():
        check.values(name, array, *rules[name])
    batch = {name: array.astype(np.int32) for name, array in batch.items()}

    if pad_to is not None:
        length = check.sizes["T"]
        check.at_least("pad_to", pad_to, length)
        batch.setdefault("attention_mask", np.ones_like(batch["input_ids"]))
        padding = ((0, 0), (0, pad_to - length))
        batch = {name: np.pad(a, padding, constant_values=fills[name]) for name, a in batch.items()}
    return batch


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.object_:
        lengths = sorted({np.size(row) for row in value})
        if len(lengths) > 1:
            raise ValueError(
                f"prepare: {name} has rows of {lengths[0]} to {lengths[-1]} tokens; it needs "
                "them padded to one length"
            )
    return np.asarray(value)
