"""`brojax doctor`."""

import typer


def doctor() -> None:
    """Check this device's Pallas kernels against the XLA path."""
    import jax

    from brojax.ops import _implementation, _self_check

    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.local_devices()[0].device_kind}")
    if _implementation.default_implementation() != "pallas":
        reason = _implementation.machine_obstacle() or "needs a Hopper GPU (H100 or H200)"
        print(f"Pallas {reason}. Every op runs on XLA here, so there is no kernel to check.")
        return
    failed = False
    for name, passed, detail in _self_check.check_kernels():
        print(f"{'ok' if passed else 'FAILED':7}{name}: {detail}", flush=True)
        failed |= not passed
    if failed:
        print('The commands will use XLA. In Python, use brojax.ops.use_implementation("xla").')
        raise typer.Exit(1)
