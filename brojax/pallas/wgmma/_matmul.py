"""Products by wgmma. `_tiles` says what each function has to do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas._layouts import Ref
from brojax.pallas._stand_in import is_interpreting


def start(
    a: jax.Array | Ref, b: Ref, add_to: jax.Array | None, transpose_a: bool, transpose_b: bool
) -> jax.Array:
    if is_interpreting():  # Plain reads, because the race detector cannot see a wgmma's.
        contracted = ((int(not transpose_a),), (int(transpose_b),)), ((), ())
        product = lax.dot_general(a[...], b[...], contracted, preferred_element_type=jnp.float32)
        plgpu.commit_smem()  # Orders the reads before later copies, as a wgmma's wait does.
        return product if add_to is None else add_to + product
    a = a.transpose((1, 0)) if transpose_a else a
    b = b.transpose((1, 0)) if transpose_b else b

    def accumulate(total: Ref) -> jax.Array:
        if add_to is not None:
            total[...] = add_to
        plgpu.wgmma(total, a, b)
        return plgpu.wgmma_accumulator_load(total, wait_n=None)

    return pl.run_scoped(accumulate, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def finish(sums: Any, leaving: int) -> Any:
    if is_interpreting():
        return sums
    plgpu.wgmma_wait(leaving)
    return lax.optimization_barrier(sums)  # Or the compiler may read them before the wait.


def carried(sums: jax.Array) -> jax.Array:
    return sums
