import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from brojax import nn
from tests.support import assert_close, normal


def random_layer(**options):
    layer = nnx.eval_shape(lambda: nn.RelPosAttention(8, num_heads=2, **options, rngs=nnx.Rngs(0)))
    seeds = itertools.count()
    return jax.tree.map(lambda x: 0.4 * np.asarray(normal(next(seeds), *x.shape)), layer)


def cell_by_cell(layer, x, height, width):
    """One image, in tiles of `height × width`, with tables stretched to fit them."""
    rows, columns, _ = x.shape
    x = np.pad(np.float64(x), ((0, -rows % height), (0, -columns % width), (0, 0)))
    qkv = x @ layer.qkv.kernel[...] + layer.qkv.bias[...]
    q, k, v = np.moveaxis(qkv.reshape(*x.shape[:2], 3, 2, 4), 2, 0)

    def entry(table, offset, side):
        at = (offset + side - 0.5) * len(table) / (2 * side - 1) - 0.5
        return np.array([np.interp(at, range(len(table)), channel) for channel in table.T])

    out = np.zeros((rows, columns, 2, 4))
    for y, x, head in np.ndindex(out.shape[:3]):
        keys = [(y - y % height + i, x - x % width + j) for i, j in np.ndindex(height, width)]
        seen = [
            k[i, j, head] / 2
            + entry(layer.rel_pos_h[...], y - i, height)
            + entry(layer.rel_pos_w[...], x - j, width)
            for i, j in keys
        ]
        weights = np.exp(np.array(seen) @ q[y, x, head])
        out[y, x, head] = weights @ np.array([v[i, j, head] for i, j in keys]) / weights.sum()
    return out.reshape(rows, columns, 8) @ layer.proj.kernel[...] + layer.proj.bias[...]


@pytest.mark.parametrize(
    ("options", "tile"),
    [({"window": 3}, (3, 3)), ({"grid_size": (4, 5)}, (4, 5)), ({"grid_size": (7, 2)}, (4, 5))],
    ids=["padded windows", "whole grid", "resampled tables"],
)
def test_against_a_loop_over_cells(options, tile):
    layer, x = random_layer(**options), normal(0, 2, 4, 5, 8)
    expected = np.stack([cell_by_cell(layer, image, *tile) for image in np.asarray(x)])
    assert_close(jax.jit(lambda layer: layer(x))(layer), expected)


@pytest.mark.parametrize("options", [{}, {"window": 2, "grid_size": 4}])
def test_it_takes_either_a_window_or_a_grid(options):
    with pytest.raises(TypeError, match="either grid_size or window"):
        random_layer(**options)
