"""Copies in which each thread moves pieces of 16 bytes. `_tiles` says what each function has to do.

They are PTX of our own. Mosaic's `cp.async` cannot stop at the end of an array, as TMA does, and it
is refused from Hopper on, where an H100 then could not test these kernels.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax._compat import read_only_ref
from brojax.pallas._layouts import Ref, swizzle_of, tiled, whole
from brojax.pallas.mma._warp import SCALAR, thread_index

WARPGROUP = 128
_PIECE = 16

# `inside` says that a piece lies both in the tile and in its array.
_LOAD = "cp.async.cg.shared.global [tile+{}], [array+{}], 16, !inside;"
_STORE = (
    "@inside ld.shared.v4.b32 {{a, b, c, d}}, [tile+{}];"
    "@inside st.global.v4.b32 [array+{}], {{a, b, c, d}};"
)


def barrier(copies: int, slots: int) -> None:
    """Loads land in the order of their fetches, so they need none."""


def fetch(copies: Iterable[tuple[Ref, Ref]], barrier: None, slot: Any, when: Any) -> None:
    synchronise()  # Another warp may still read what these replace.
    pl.when(when)(lambda: start_loads(copies))
    close_group()


def wait_for_loads(barrier: None, slot: Any, leaving: int, warpgroups: int = 1) -> None:
    _run(f"cp.async.wait_group {leaving};")
    synchronise(warpgroups)  # A thread has waited only for its own pieces.


def fence() -> None:
    """Threads do all reading and writing, and Mosaic puts a barrier on each side of a store."""


def send(copies: Iterable[tuple[Ref, Ref]]) -> None:
    for source, destination in copies:
        _copy(_STORE, source, destination, WARPGROUP)


def wait_for_stores(to_leave: bool) -> None:
    """`send` has read its tiles by the time that it returns."""


def start_loads(copies: Iterable[tuple[Ref, Ref]], warpgroups: int = 1) -> None:
    """Shared out among so many warpgroups, which all have to call this."""
    for source, destination in copies:
        _copy(_LOAD, destination, source, warpgroups * WARPGROUP)


def close_group() -> None:
    """The loads since the last group are one more, which `leaving` counts even if it is empty."""
    _run("cp.async.commit_group;")


def synchronise(warpgroups: int = 1) -> None:
    """This warpgroup's four warps, or else all of the block's."""
    if warpgroups > 1:
        _run("bar.sync 0;")
    else:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _run(ptx: str) -> None:
    @plgpu.inline_mgpu()
    def run(_: Any) -> None:
        mgpu.utils.inline_ptx(ptx, convergent=True)

    run()


class _Window(NamedTuple):
    """Where a tile lies in its array. It may reach past the end, but not start before zero."""

    array: Ref
    corner: list[Any]
    axes: list[int]  # Those of the array that the tile has.

    @classmethod
    def of(cls, view: Ref) -> "_Window":
        array = whole(view)
        corner: list[Any] = [0] * len(array.shape)
        axes = list(range(len(array.shape)))
        for indexer in () if view is array else view.transforms:
            for axis, index in zip(tuple(axes), indexer.indices, strict=True):
                corner[axis] += index.start if isinstance(index, pl.Slice) else index
                if not isinstance(index, pl.Slice):
                    axes.remove(axis)
        return cls(array, corner, axes)


def _copy(instruction: str, tile: Ref, view: Ref, threads: int) -> None:
    """Neighbouring threads take the pieces of one swizzled row, and all step down and across."""
    if (tile.shape, tile.dtype) != (view.shape, view.dtype):
        raise TypeError(f"a copy cannot join {tile.dtype}{tile.shape} and {view.dtype}{view.shape}")
    (array, corner, axes), itemsize = _Window.of(view), tile.dtype.itemsize
    height, width = (1, *tile.shape)[-2:]
    is_tiled, row_bytes = height % 8 == 0, width * itemsize
    strip = swizzle_of(row_bytes) if is_tiled else row_bytes
    per_row = strip // _PIECE
    at_once = threads // per_row

    thread = thread_index() & threads - 1
    row, piece = lax.div(thread, jnp.int32(per_row)), thread & per_row - 1
    offset = (row & -8) * row_bytes + (row & 7) * strip + piece * _PIECE
    if is_tiled:
        offset ^= (lax.shift_right_logical(offset, jnp.int32(7)) & per_row - 1) * _PIECE

    left_edge = corner[axes[-1]]
    may_overrun = not isinstance(left_edge, int) or left_edge + width > array.shape[axes[-1]]
    corner[axes[-1]] += piece * (_PIECE // itemsize)
    columns_left = array.shape[axes[-1]] - corner[axes[-1]]
    rows_left, stride = height - row, 0
    if len(axes) == 2:
        corner[axes[0]] += row
        rows_left = jnp.minimum(rows_left, array.shape[axes[0]] - corner[axes[0]])
        stride = math.prod(array.shape[axes[0] + 1 :]) * itemsize

    lines = []
    for across, down in itertools.product(range(0, row_bytes, strip), range(0, height, at_once)):
        lines.append(f"setp.gt.s32 inside, $4, {down};")
        if may_overrun:
            lines.append(f"setp.gt.and.s32 inside, $5, {across // itemsize}, inside;")
        line = instruction.format(down * row_bytes + 8 * across, down * stride + across)
        if instruction == _LOAD and down + at_once > height:  # No zeros may land below the tile.
            line = f"setp.lt.s32 ours, $3, {height - down}; @ours {line}"
        lines.append(line)

    transforms = tiled(*tile.shape, dtype=tile.dtype).transforms if is_tiled else ()
    array_type = read_only_ref() if instruction == _LOAD else plgpu.RefType()

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), array_type, *[SCALAR] * 4))
    def run(_: Any, tile: Any, piece: Any, *scalars: Any) -> None:
        mgpu.utils.inline_ptx(
            "{ .reg .pred inside, ours; .reg .b32 tile, a, b, c, d; .reg .b64 array;\n"
            "add.s32 tile, $0, $2; cvta.to.global.u64 array, $1;\n" + "\n".join(lines) + " }",
            *map(mgpu.utils.memref_ptr, (tile, piece)),
            *(x.registers.item() for x in scalars),
        )

    run(tile, array.at[*corner], offset, row, rows_left, columns_left)  # These are $0 to $5.
