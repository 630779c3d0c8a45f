"""What an attention layer keeps between calls."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class KVCache(NamedTuple):
    """Keys and values in fixed-size buffers. The first `lengths` slots of each row are filled."""

    k: Float[Array, "B S Hkv D"]
    v: Float[Array, "B S Hkv Dv"]
    lengths: Int[Array, " B"]
