"""Fixed, sparse linear maps along an axis: what resizing and adaptive pooling are made of."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from brojax.ops._vjp import define_op, widen

# Up to here the gathers and their sum are fused into one pass.
_MAX_UNROLLED_TAPS = 16


class AxisMap(NamedTuple):
    """Along `axis`, entry e adds `weights[e]·x[sources[e]]` to `y[targets[e]]`."""

    axis: int  # Counted from the end.
    source_size: int
    target_size: int
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def transposed(self) -> "AxisMap":
        axis, source_size, target_size, sources, targets, weights = self
        return AxisMap(axis, target_size, source_size, targets, sources, weights)

    def apply(self, x: Array) -> Array:
        """Each output gathers its own inputs, since a scatter is slow and not deterministic."""
        sources, weights = self._table()
        weights = weights.reshape(weights.shape + (1,) * (-1 - self.axis))

        def gather(sources: np.ndarray) -> Array:
            if (sources < self.source_size).all():
                return jnp.take(x, sources, self.axis, mode="clip")
            return jnp.take(x, sources, self.axis, mode="fill", fill_value=0)

        if not 0 < sources.shape[1] <= _MAX_UNROLLED_TAPS:
            return (gather(sources) * weights).sum(self.axis)
        first, *rest = (gather(column) * weights[:, i] for i, column in enumerate(sources.T))
        return sum(rest, first)

    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """A row of sources and of weights for each target. Unused places point past the end."""
        (used,) = np.nonzero(self.weights)
        order = used[np.argsort(self.targets[used], kind="stable")]
        rows = self.targets[order]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = (self.target_size, columns.max(initial=-1) + 1)
        sources, weights = np.full(shape, self.source_size, np.int32), np.zeros(shape, np.float32)
        sources[rows, columns], weights[rows, columns] = self.sources[order], self.weights[order]
        return sources, weights


def _map_axes_forward(x: Array, *, maps: tuple[AxisMap, ...]) -> tuple[Array, None]:
    y = widen(x)
    for axis_map in maps:
        y = axis_map.apply(y)
    return y.astype(x.dtype), None


def _map_axes_backward(_: None, g: Array, *, maps: tuple[AxisMap, ...]) -> tuple[Array]:
    return _map_axes_forward(g, maps=tuple(each.transposed() for each in reversed(maps)))[:1]


map_axes = define_op(_map_axes_forward, _map_axes_backward)
