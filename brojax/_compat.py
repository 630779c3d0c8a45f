"""Every use of JAX's private modules, and every difference between JAX versions."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

# Earlier releases can neither interpret nor race-check the kernels, so nothing vouches for them.
PALLAS_JAX_VERSION = "0.11.2"
HAS_PALLAS = jax.__version_info__ >= tuple(map(int, PALLAS_JAX_VERSION.split(".")))

_interpreter_turn = threading.Lock()


def reset_interpreter() -> None:
    """Make the kernel interpreter usable again after an exception."""
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    interpret_pallas_call.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()  # Or every later ordered callback inherits the failure.
    if _interpreter_turn.locked():
        _interpreter_turn.release()


def allow_interpreter_in_checkpoint() -> None:
    """Let `jax.checkpoint` take an interpreted kernel, whose ordered callbacks it refuses."""
    from jax._src import callback, effects

    effects.remat_allowed_effects.add_type(callback.OrderedIOEffect)


@contextlib.contextmanager
def without_compilation_cache() -> Iterator[None]:
    """Compile afresh in this block. JAX otherwise decides once whether it uses its cache."""
    from jax._src import compilation_cache, config

    compilation_cache.reset_cache()
    try:
        with config.enable_compilation_cache(False):
            yield
    finally:
        compilation_cache.reset_cache()


@contextlib.contextmanager
def lowered_kernels() -> Iterator[list[tuple[str, int]]]:
    """Yield a list that gains the name and shared-memory bytes of each kernel that is lowered."""
    from unittest import mock

    from jax.experimental.mosaic.gpu import core

    kernels = []
    lower = core._lower_as_gpu_kernel

    def record(*args: Any, **options: Any) -> Any:
        size = core._smem_tree_size(options["smem_scratch_shape"])
        kernels.append((options["kernel_name"], size))
        return lower(*args, **options)

    with mock.patch.object(core, "_lower_as_gpu_kernel", record):
        yield kernels


@contextlib.contextmanager
def interpreter_taking_turns() -> Iterator[None]:
    """Interpret a sharded kernel on one device at a time: devices spoil each other's state."""
    from unittest import mock

    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    begin, end = gpu_callbacks._initialize_shared_memory, gpu_callbacks._clean_up_shared_memory

    def take_turn(**options: Any) -> Any:
        if not _interpreter_turn.acquire(timeout=120):
            raise TimeoutError("the kernel on another device never finished")
        return begin(**options)

    def end_turn(token: Any) -> Any:
        token = end(token)
        _interpreter_turn.release()
        return token

    hooks: Any = {"_initialize_shared_memory": take_turn, "_clean_up_shared_memory": end_turn}
    with (
        mock.patch.multiple(jaxpr_interpret.DeviceInfo, device_id=0, num_devices=1),
        mock.patch.multiple(gpu_callbacks, **hooks),
    ):
        yield


@contextlib.contextmanager
def quick_io_callbacks() -> Iterator[None]:
    """Hand callbacks NumPy arrays. Placing each on a device is most of the interpreter's time."""
    from unittest import mock

    import numpy as np
    from jax._src import callback
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    place_and_call = callback.io_callback_impl

    def call(*args: Any, **options: Any) -> Any:
        function = options["callback"]
        options["callback"] = lambda: function(*map(np.array, args))
        return place_and_call(**options)

    def to_int(x: Any) -> Any:
        return x if isinstance(x, jax.core.Tracer) else int(x)

    with (
        mock.patch.object(callback, "io_callback_impl", call),
        mock.patch.object(shared_memory, "_to_int", to_int),
    ):
        yield
