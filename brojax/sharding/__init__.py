"""Where arrays lie on a mesh, and how ops run on them. `_hosts` keeps several hosts in step."""

from brojax.sharding._axes import (
    BATCH_AXES,
    gathered,
    is_variable,
    row_spec,
    split,
    split_by_rows,
    weight_sharding,
    weights_are_split,
)
from brojax.sharding._backward import on_auto_axes, vary_like
from brojax.sharding._per_shard import per_shard

__all__ = [
    "BATCH_AXES",
    "gathered",
    "is_variable",
    "on_auto_axes",
    "per_shard",
    "row_spec",
    "split",
    "split_by_rows",
    "vary_like",
    "weight_sharding",
    "weights_are_split",
]
