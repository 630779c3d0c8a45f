"""Processes with other CPU devices than the tests' own two."""

import contextlib
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def mesh_of(data, fsdp):
    return jax.sharding.Mesh(np.reshape(jax.devices(), (data, fsdp)), ("data", "fsdp"))


@contextlib.contextmanager
def hosts(count, devices):
    """Yield `run(function, *args)`, which calls it on every host and lists what each returned."""

    def run(function, *args):
        futures = [pool.submit(function, *args) for pool in pools]
        return [future.result() for future in futures]

    address, context = free_address(), multiprocessing.get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, context, _start, (devices, address, count, index))
        for index in range(count)
    ]
    try:
        yield run
    finally:
        # A test that failed may have left one waiting for another.
        for process in [process for pool in pools for process in pool._processes.values()]:
            process.kill()
        for pool in pools:
            pool.shutdown()


def _start(devices, address, count, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if count > 1:
        jax.config.update("jax_enable_compilation_cache", False)  # See docs/many-devices.md.
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
