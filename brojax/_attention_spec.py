"""What one attention call computes, in the form that the XLA path and the kernels share."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """Query i sees key j if `first[i] <= j <= last[i]` and neither optional mask hides it.

    Causal, windowed, packed and cached attention differ only in these bounds, which lie in
    `0 <= first` and `last < S`. A query with `last < first` sees nothing.
    """

    first: Int[Array, "B T"]
    last: Int[Array, "B T"]
    key_mask: Bool[Array, "B S"] | None = None
    # The bounds span a segment from end to end, but other segments may lie in between.
    segment_ids: Int[Array, "B T"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """`score = softcap(scale·q·k) + bias + row_bias[key's row] + column_bias[key's column]`.

    The gradient of a `Scoring` is another one, with gradients in place of the arrays.
    """

    scale: float = dataclasses.field(metadata={"static": True})
    softcap: float | None = dataclasses.field(default=None, metadata={"static": True})
    bias: Float[Array, "#B #H #T #S"] | None = None
    # Both or neither. The keys form a grid: key j is in row j // columns and column j % columns.
    row_bias: Float[Array, "B H T rows"] | None = None
    column_bias: Float[Array, "B H T columns"] | None = None
