"""What kernels do with tiles. Products and copies go to the card's instruction set from here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from brojax.pallas import mma, wgmma
from brojax.pallas._cards import WGMMA, instructions
from brojax.pallas._launch import size_in_bytes
from brojax.pallas._layouts import TILE, Ref, Source
from brojax.pallas._registers import write

Ring = wgmma.Ring | mma.Ring


def _ours() -> Any:
    return wgmma if instructions() == WGMMA else mma


def span(index: jax.Array, size: int) -> pl.Slice:
    return pl.ds(index * size, size)


class Pending(NamedTuple):
    """The sums of a product that may be in flight. Only `finish` may read them."""

    registers: jax.Array


def carried(sums: jax.Array) -> Pending:
    """Sums in the form that a loop should carry them."""
    return Pending(_ours().carried(sums))


def no_sums(shape: tuple[int, ...]) -> Pending:
    return carried(full(shape, 0.0))


def fold(first: Any, end: Any, step: Callable[..., jax.Array], tile: jax.Array) -> jax.Array:
    """`lax.fori_loop` for one float32 tile."""

    def one(index: jax.Array, tile: jax.Array) -> jax.Array:
        return carried(step(index, plgpu.layout_cast(tile, TILE))).registers

    return plgpu.layout_cast(lax.fori_loop(first, end, one, carried(tile).registers), TILE)


def matmul(a: jax.Array | Ref, b: Ref, **options: Any) -> jax.Array:
    """`start` a product, and wait for it. None is in flight on return."""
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

    `b` is a ref, and so is `a` if it is transposed. A wgmma sees stores from registers only after
    a fence, which `only_copied` leaves out: pass it if copies alone wrote the operands.
    """
    if not only_copied:
        fence()
    return Pending(_ours().start(a, b, add_to, transpose_a, transpose_b))


def finish(pending: Any, *, leaving: int = 0) -> Any:
    """The sums of a pytree of products. The last `leaving` that were started stay in flight."""
    sums = jax.tree.map(lambda x: x.registers, pending, is_leaf=lambda x: isinstance(x, Pending))
    return _ours().finish(sums, leaving)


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


def load(ref: Ref, layout: Any = TILE, dtype: Any = None) -> jax.Array:
    """Read untiled shared or global memory as a `TILE`, or a `PER_ROW` or `PER_COLUMN` vector."""
    # Inside `shard_map`, JAX 0.11 types a loaded value as varying and no computed one, and a loop's
    # carry must keep its type. The compiler drops the product.
    return 1 * plgpu.load(ref, layout=layout, optimized=False).astype(dtype or ref.dtype)


def barrier(copies: int, slots: int = 1) -> Any:
    """What to ask `launch` for, to `fetch` so many copies at once into each of so many slots."""
    return _ours().barrier(copies, slots)


def fetch(
    copies: Iterable[tuple[Ref, Ref]], barrier: Ref, slot: Any = 0, *, when: Any = True
) -> None:
    """Start copies from global memory. What lies past the end of an array reads as zeros."""
    _ours().fetch(copies, barrier, slot, when)


def wait_for_loads(barrier: Ref, slot: Any = 0, *, leaving: int = 0) -> None:
    """Wait for one `fetch`. At least `leaving` others followed it, counting those not `when`."""
    _ours().wait_for_loads(barrier, slot, leaving)


def fence() -> None:
    """Put the threads' loads and stores so far before later wgmmas and TMA's later copies."""
    _ours().fence()


def send(*copies: tuple[Ref, Ref]) -> None:
    """Start copies of what was just stored in shared memory. They stop at the end of an array."""
    _ours().send(copies)


def wait_for_stores(*, to_leave: bool = False) -> None:
    """Until all that was sent has landed, or only until it has left shared memory."""
    _ours().wait_for_stores(to_leave)


def start_store(
    value: jax.Array, staging: Ref, destination: Ref, *, transposed: bool = False
) -> None:
    """As `store`, but it waits only for earlier copies to leave `staging`, and not for its own."""
    wait_for_stores(to_leave=True)
    write(staging, value, transposed=transposed)
    send((staging, destination))


def store(value: jax.Array, staging: Ref, destination: Ref) -> None:
    """Write registers to global memory through `staging`, which is free again on return."""
    store_all((value, staging, destination))
    wait_for_stores()


def store_all(*stores: tuple[jax.Array, Ref, Ref]) -> None:
    """`store` values, each through a buffer of its own. The kernel has to wait for them to land."""
    for value, staging, _ in stores:
        staging[...] = value.astype(staging.dtype)
    send(*((staging, destination) for _, staging, destination in stores))
    wait_for_stores(to_leave=True)


def ring(readers: int, **buffers: Any) -> Ring:
    """What to ask `launch` for, to `stream` tiles through buffers of shape [slots, ...]."""
    return _ours().Ring.scratch(readers, **buffers)


def slots_that_fit(slot: Any, others: Any, room: int) -> int:
    """How many of one slot's buffers fit in `room` bytes, beside the `others` and the barriers."""
    return (room - 2048 - size_in_bytes(others)) // size_in_bytes(slot)


def warpgroups(workers: int) -> int:
    """How many a kernel needs, to `stream` tiles past so many workers."""
    return workers + instructions().overlaps


def stream(
    workers: int,
    rings: Sequence[Ring],
    steps: jax.Array,
    sources: Callable[[jax.Array], Source],
    compute: Callable[..., None],
) -> None:
    """Run `compute(worker, *rings)` on each worker, while each step's tiles fill the rings.

    In each step a worker has to `wait` for the rings in their order, and then to `release` them.
    """
    _ours().stream(workers, rings, steps, sources, compute)
