"""Scalars that differ between the threads of a warpgroup, which Pallas has no word for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import arith, vector

from brojax.pallas._layouts import TILE

SCALAR = plgpu.Layout.WG_SPLAT(())


def thread_index() -> jax.Array:
    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=SCALAR))
    def index(_: Any) -> Any:
        return mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True)

    return index()


def any_in_warp(holds: jax.Array) -> jax.Array:
    """Over this warp's rows of a tile. A branch on it may hold no barrier."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)
    def vote(_: Any, holds: Any) -> Any:
        each = (vector.extract(pair, [], [i]) for pair in holds.registers.flat for i in (0, 1))
        ours = functools.reduce(arith.ori, each)
        ptx = "vote.sync.any.pred $0, $1, 0xffffffff;"
        found = mgpu.utils.inline_ptx(ptx, ours, result_types=ours.type, convergent=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(holds)
