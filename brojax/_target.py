"""What a program is being compiled for. Every choice of tile, kernel or CPU trick asks this."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax


class Card(NamedTuple):
    """A GPU. Its generation and shared memory are 0 where they are not known."""

    name: str
    generation: int  # 90 for compute capability 9.0.
    multiprocessors: int
    shared_memory: int  # The most bytes that one block may ask for.


class Target(NamedTuple):
    platform: str  # cpu, gpu or tpu.
    devices: int  # How many the program may be split over.
    card: Card | None = None

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


# Under jit a mesh gives only a card's name and multiprocessors. For a card that is not attached,
# a word of that name gives its generation and its KiB of shared memory.
_ABSENT_CARDS = {
    "A100": (80, 163),
    "RTX ?30[6-9]0|A10G?|A40": (86, 99),
    "RTX ?40[6-9]0|L4|L40S?": (89, 99),
    "H100|H200|H800|GH200": (90, 227),
    "G?B200": (100, 227),
    "RTX ?50[6-9]0": (120, 99),
}
# The mesh, the default device and this are all part of jit's cache key.
_held = jax.make_user_context(default_value=None)


def target() -> Target:
    """That of the context's mesh, else of `jax.default_device`, else of the default backend."""
    if _held.value:
        return _held.value
    mesh = jax.sharding.get_abstract_mesh()
    device = mesh.abstract_device or _default_device()
    devices = jax.device_count() if mesh.empty else mesh.size
    return Target(device.platform, devices, _card(device) if device.platform == "gpu" else None)


@contextlib.contextmanager
def holding(earlier: Target) -> Iterator[None]:
    """Trace for an earlier target, in code that JAX calls after the caller's blocks have ended."""
    # Most often nothing has changed, and the block should share its traces with the code around it.
    with contextlib.nullcontext() if target() == earlier else _held(earlier):
        yield


def attached_cards() -> dict[Card, Any]:
    """The first of this process's devices for each kind of GPU that it has."""
    try:
        devices = jax.local_devices(backend="gpu")
    except RuntimeError:
        return {}
    cards: dict[Card, Any] = {}
    for device in devices:
        cards.setdefault(_card(device), device)
    return cards


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # None, a platform's name or a device.
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _card(device: Any) -> Card:
    name = device.device_kind
    if isinstance(device, jax.sharding.AbstractDevice):
        default = _default_device()
        known = [_card(default)] if default.platform == "gpu" else []
        card = next((c for c in (*known, *attached_cards()) if c.name == name), absent_card(name))
        return card if device.num_cores is None else card._replace(multiprocessors=device.num_cores)
    # AMD's cards name an architecture in place of a version.
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    return Card(
        name,
        int(version[1] + version[2]) if version else 0,
        getattr(device, "core_count", 0),
        getattr(device, "shared_memory_per_block_optin", 0),
    )


def absent_card(name: str) -> Card:
    found = (facts for word, facts in _ABSENT_CARDS.items() if re.search(rf"\b({word})\b", name))
    generation, kibibytes = next(found, (0, 0))
    return Card(name, generation, 0, 1024 * kibibytes)
