"""What all cards since Ampere have: `mma`, and copies by the threads themselves."""

from brojax.pallas.mma._copies import (
    barrier,
    fence,
    fetch,
    send,
    wait_for_loads,
    wait_for_stores,
)
from brojax.pallas.mma._matmul import carried, finish, start
from brojax.pallas.mma._pipeline import Ring, stream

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
