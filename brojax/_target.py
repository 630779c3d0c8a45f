"""What a program is being compiled for."""

from typing import NamedTuple

import jax


class Target(NamedTuple):
    platform: str  # cpu, gpu or tpu.

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


def target() -> Target:
    return Target(jax.default_backend())
