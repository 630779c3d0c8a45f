"""The gated delta rule's kernels, one for each stage.

The chunked kernels take a whole number of chunks, and head sizes of 64 or 128. Their states are
transposed, [dv, dk], for the reason that `_serial` gives.
"""

from brojax.pallas.delta_rule._chunks import CHUNK, Gates
from brojax.pallas.delta_rule._gradients import Head, chunk_gradients
from brojax.pallas.delta_rule._pairs import prepare_pairs
from brojax.pallas.delta_rule._serial import Operands, backward_passes, forward_pass
from brojax.pallas.delta_rule._step import recur

__all__ = [
    "CHUNK",
    "Gates",
    "Head",
    "Operands",
    "backward_passes",
    "chunk_gradients",
    "forward_pass",
    "prepare_pairs",
    "recur",
]
