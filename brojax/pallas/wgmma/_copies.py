"""Copies by TMA. `_tiles` says what each function has to do."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas._layouts import Ref


def barrier(copies: int, slots: int) -> Any:
    return plgpu.Barrier(num_arrivals=copies, num_barriers=slots)


def fetch(copies: Iterable[tuple[Ref, Ref]], barrier: Ref, slot: Any, when: Any) -> None:
    @pl.when(when)
    def _() -> None:
        for source, destination in copies:
            plgpu.copy_gmem_to_smem(source, destination, barrier.at[slot])


def wait_for_loads(barrier: Ref, slot: jax.Array | int, leaving: int) -> None:
    plgpu.barrier_wait(barrier.at[slot])


def fence() -> None:
    plgpu.commit_smem()


def send(copies: Iterable[tuple[Ref, Ref]]) -> None:
    fence()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)


def wait_for_stores(to_leave: bool) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=to_leave)
