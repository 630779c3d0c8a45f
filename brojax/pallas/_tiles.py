"""Tiles in shared memory and in registers, and the one matmul that every kernel uses.

A register tile is [64·m, 8·n], in the layout of a wgmma's result. A vector has one entry for each
row of a tile or one for each column, and cannot change from one kind to the other.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from brojax.pallas._stand_in import is_interpreting

Ref = Any

TILE = plgpu.Layout.WGMMA
PER_ROW = TILE.reduce(1)
PER_COLUMN = TILE.reduce(0)


def tiled(*shape: int, dtype: DTypeLike) -> Any:
    """Shared memory whose last two axes a wgmma can read."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = next(n for n in (128, 64, 32) if shape[-1] * itemsize % n == 0)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    transforms = (tiling, plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def span(index: jax.Array, size: int) -> pl.Slice:
    return pl.ds(index * size, size)


class Pending(NamedTuple):
    """The sums of a wgmma that may be in flight. Only `finish` may read them."""

    registers: jax.Array


def matmul(a: jax.Array | Ref, b: Ref, **options: Any) -> jax.Array:
    """`start` a product, and wait for it. No wgmma is in flight on return."""
    return finish(start(a, b, **options))


def start(
    a: jax.Array | Ref,
    b: Ref,
    *,
    add_to: jax.Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    only_copied: bool = False,
) -> Pending:
    """Start `add_to + a @ b` in float32. Its operands have to stay as they are until `finish`.

    `b` is in shared memory, and so is `a` if it is transposed. A wgmma sees stores from registers
    only after a fence, which `only_copied` leaves out: pass it if TMA alone wrote the operands.
    """
    if is_interpreting():  # Plain reads, because the race detector cannot see a wgmma's.
        contracted = ((int(not transpose_a),), (int(transpose_b),)), ((), ())
        product = lax.dot_general(a[...], b[...], contracted, preferred_element_type=jnp.float32)
        plgpu.commit_smem()  # Orders the reads before later copies, as a wgmma's wait does.
        return Pending(product if add_to is None else add_to + product)
    if not only_copied:
        plgpu.commit_smem()
    a = a.transpose((1, 0)) if transpose_a else a
    b = b.transpose((1, 0)) if transpose_b else b

    def accumulate(total: Ref) -> jax.Array:
        if add_to is not None:
            total[...] = add_to
        plgpu.wgmma(total, a, b)
        return plgpu.wgmma_accumulator_load(total, wait_n=None)

    return Pending(pl.run_scoped(accumulate, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32)))


def finish(pending: Any, *, leaving: int = 0) -> Any:
    """The sums of a pytree of products. The last `leaving` that were started stay in flight."""
    sums = jax.tree.map(lambda x: x.registers, pending, is_leaf=lambda x: isinstance(x, Pending))
    if is_interpreting():
        return sums
    plgpu.wgmma_wait(leaving)
    return lax.optimization_barrier(sums)  # Or the compiler may read them before the wait.


def full(
    shape: tuple[int, ...], value: Any, dtype: DTypeLike = jnp.float32, *, layout: Any = TILE
) -> jax.Array:
    """A constant with a layout, which a loop's initial carry must have."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each entry's row (axis 0) or column (axis 1)."""
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), TILE)


def per_row(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The tile `vector[:, None]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [0]), TILE)


def per_column(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The tile `vector[None, :]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [1]), TILE)


def load(ref: Ref, layout: Any = TILE) -> jax.Array:
    """Read untiled shared or global memory as a `TILE`, or a `PER_ROW` or `PER_COLUMN` vector."""
    # Inside `shard_map`, JAX 0.11 types a loaded value as varying and no computed one, and a loop's
    # carry must keep its type. The compiler drops the product.
    return 1 * plgpu.load(ref, layout=layout, optimized=False)


def unhoisted(index: jax.Array | int) -> jax.Array:
    """An index whose addresses are worked out here, each time round a loop.

    The compiler would otherwise work out every wgmma's addresses ahead of the loop, and spill them.
    """
    return lax.optimization_barrier(jnp.int32(index))


def fetch(copies: Iterable[tuple[Ref, Ref]], barrier: Ref) -> None:
    """Start copies from global memory, which arrive on `barrier` once each."""
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, barrier)


def send(*copies: tuple[Ref, Ref]) -> None:
    """Start copies of what was just stored in shared memory. The caller waits for them."""
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)


def start_store(
    value: jax.Array, staging: Ref, destination: Ref, *, transposed: bool = False
) -> None:
    """As `store`, but it waits only for earlier copies to leave `staging`, and not for its own."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    (staging.transpose((1, 0)) if transposed else staging)[...] = value.astype(staging.dtype)
    send((staging, destination))


def store(value: jax.Array, staging: Ref, destination: Ref) -> None:
    """Write registers to global memory through `staging`, which is free again on return."""
    store_all((value, staging, destination))
    plgpu.wait_smem_to_gmem(0)


def store_all(*stores: tuple[jax.Array, Ref, Ref]) -> None:
    """`store` values, each through a buffer of its own. The kernel has to wait for them to land."""
    for value, staging, _ in stores:
        staging[...] = value.astype(staging.dtype)
    send(*((staging, destination) for _, staging, destination in stores))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
