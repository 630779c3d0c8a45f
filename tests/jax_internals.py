"""The tests' every use of JAX's private modules. Some exist only where the kernels run."""

import contextlib
import uuid
from unittest import mock

import jax
import numpy as np


def reset_interpreter():
    """Make the kernel interpreter usable again after an exception."""
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    interpret_pallas_call.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()  # Or every later ordered callback inherits the failure.


@contextlib.contextmanager
def without_compilation_cache():
    """Compile afresh in this block. JAX otherwise decides once whether it uses its cache."""
    from jax._src import compilation_cache, config

    compilation_cache.reset_cache()
    try:
        with config.enable_compilation_cache(False):
            yield
    finally:
        compilation_cache.reset_cache()


@contextlib.contextmanager
def lowered_kernels():
    """Yield a list that gains each lowered kernel's name, symbol and bytes of shared memory.

    Every symbol is new, since Mosaic would not compile a kernel that it has seen before.
    """
    from jax.experimental.mosaic.gpu import core

    kernels = []
    lower = core._lower_as_gpu_kernel

    def record(*args, **options):
        size = core._smem_tree_size(options["smem_scratch_shape"])
        name = options["kernel_name"]
        unique = options["kernel_name"] = f"{name}_{uuid.uuid4().hex}"
        kernels.append((name, f"{unique}_mosaic_gpu_kernel", size))
        return lower(*args, **options)

    with mock.patch.object(core, "_lower_as_gpu_kernel", record):
        yield kernels


@contextlib.contextmanager
def interpreter_in_lockstep():
    """Make devices finish each block together: the first would wipe the others' race state."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    finish = gpu_callbacks.cluster_finished

    def finish_together(**options):
        devices = gpu_callbacks._get_shared_memory().barrier
        devices.wait()
        token = finish(**options)
        devices.wait()
        return token

    with mock.patch.object(gpu_callbacks, "cluster_finished", finish_together):
        yield


@contextlib.contextmanager
def quick_io_callbacks():
    """Hand callbacks NumPy arrays. Placing each on a device is most of the interpreter's time."""
    from jax._src import callback
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    place_and_call = callback.io_callback_impl

    def call(*args, **options):
        function = options["callback"]
        options["callback"] = lambda: function(*map(np.array, args))
        return place_and_call(**options)

    def to_int(x):
        return x if isinstance(x, jax.core.Tracer) else int(x)

    with (
        mock.patch.object(callback, "io_callback_impl", call),
        mock.patch.object(shared_memory, "_to_int", to_int),
    ):
        yield
