"""Hopper's instructions: products and TMA's copies, which both run in the background."""

from brojax.pallas.wgmma._copies import (
    barrier,
    fence,
    fetch,
    send,
    wait_for_loads,
    wait_for_stores,
)
from brojax.pallas.wgmma._matmul import carried, finish, start
from brojax.pallas.wgmma._pipeline import Ring, stream

__all__ = [
    "Ring",
    "barrier",
    "carried",
    "fence",
    "fetch",
    "finish",
    "send",
    "start",
    "stream",
    "wait_for_loads",
    "wait_for_stores",
]
