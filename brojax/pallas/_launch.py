"""Launches a kernel, on the card or on what stands in for one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax._target import holding, target
from brojax.pallas._cards import acting_as, real_card
from brojax.pallas._stand_in import stand_in

# A mesh axis of the same name would silently take the place of a grid axis.
_PREFIX = "brojax_grid_"


class Cost(NamedTuple):
    """What a launch declares in its name scope, for profiles and for the cost benchmark."""

    flops: float = 0
    bytes: float | None = None  # To and from global memory. By default each operand moves once.


def size_in_bytes(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def index_along(name: str) -> jax.Array:
    """Inside a kernel, the index along a grid axis, or along `"warpgroup"` if there are several."""
    return lax.axis_index(_PREFIX + name)


def worker_among(workers: int) -> jax.Array:
    """Inside a kernel that has only these warpgroups, which of them this is."""
    return index_along("warpgroup") if workers > 1 else jnp.int32(0)


def unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """Inside a kernel, the place of a flat index."""
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [
        lax.rem(lax.div(index, jnp.int32(stride)), jnp.int32(size))
        for stride, size in zip(strides, shape, strict=True)
    ]


def launch(
    body: Callable[[Any, Any, Any], None],
    inputs: Any,
    outputs: Any,
    scratch: Any,
    *,
    name: str,
    grid: dict[str, int],
    warpgroups: int = 1,
    cost: Cost = Cost(),
) -> Any:
    """Run `body(inputs, outputs, scratch)` on refs, once for each block of the grid.

    All three are pytrees that may hold None: of arrays, of `jax.ShapeDtypeStruct`, and of shared
    memory and barriers. The grid's last axis changes fastest, and only it may exceed 65535.
    """
    arrays = jax.tree.leaves(inputs)
    trees = jax.tree.structure((inputs, outputs, scratch))
    called_for, other_card = target(), acting_as.value

    def on_refs(*refs: Any) -> None:
        with holding(called_for), acting_as(other_card):  # It may be traced later, as by vmap.
            if (card := real_card()).generation < 90:
                _check_architecture(card.name)
            body(*jax.tree.unflatten(trees, refs))

    kernel = (stand_in.value or plgpu.kernel)(
        on_refs,
        out_type=jax.tree.leaves(outputs),
        scratch_types=jax.tree.leaves(scratch),
        grid=tuple(grid.values()),
        grid_names=tuple(_PREFIX + axis for axis in grid),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name=_PREFIX + "warpgroup" if warpgroups > 1 else None,
        kernel_name=name,
        # Under Warpgroup semantics, layout inference can take minutes.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    overwritten = [x for x in arrays if isinstance(x, jax.Ref)]
    moved = size_in_bytes((inputs, outputs, overwritten)) if cost.bytes is None else cost.bytes
    with jax.named_scope(f"{name}[flops={cost.flops:.0f},bytes={moved:.0f}]"):
        return jax.tree.unflatten(jax.tree.structure(outputs), kernel(*arrays))


def _check_architecture(card: str) -> None:
    """Mosaic takes any card but the default device for an H100, and compiling then aborts."""

    @plgpu.inline_mgpu()
    def when_lowered(_: Any) -> None:
        if mgpu.utils.get_arch().major >= 9:
            raise NotImplementedError(
                f"the kernels compile for {card} only where `jax.default_device` is such a card; "
                'make it one, or run under `use_implementation("xla")`'
            )

    when_lowered()


def launch_updating(
    body: Callable[..., None],
    state: jax.Array,
    inputs: Any,
    outputs: Any,
    *rest: Any,
    **options: Any,
) -> tuple[Any, jax.Array]:
    """`launch` for `body(old, new, inputs, outputs, scratch)`. It also returns the new state.

    `old` and `new` are one buffer where they can be, or XLA would copy a donated cache's state.
    """
    if jax.typeof(state).manual_axis_type.varying:  # Mosaic takes no ref inside such a `shard_map`.
        return launch(
            lambda given, made, scratch: body(given[0], made[1], given[1], made[0], scratch),
            (state, inputs),
            (outputs, jax.ShapeDtypeStruct(state.shape, state.dtype)),
            *rest,
            **options,
        )
    # Or differentiating a loop would hoist the ref of a state that is the same in every round.
    state, inputs = lax.optimization_barrier((state, inputs))
    ref = jax.new_ref(state)
    results = launch(
        lambda given, *others: body(given[0], *given, *others),
        (ref, inputs),
        outputs,
        *rest,
        **options,
    )
    return results, jax.freeze(ref)
