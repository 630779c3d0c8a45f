"""`brojax doctor`."""

import os

import typer


def doctor() -> None:
    """Check this device's Pallas kernels against the XLA path, and remember the verdict."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The trials run elsewhere.
    import jax

    from brojax._target import target
    from brojax.ops import _implementation
    from brojax.ops._self_check import _trials, _verdict
    from brojax.pallas._cards import ACT_AS, CARDS_IN_WORDS, acting_as, instructions, kernel_card

    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.local_devices()[0].device_kind}")
    if card := target().card:
        sizes = f"{card.multiprocessors} multiprocessors, {card.shared_memory // 1024} KiB"
        print(f"sm_{card.generation}, {sizes} of shared memory for a block")
    if not _implementation.card_to_check():
        reason = _implementation.card_obstacle() or f"needs {CARDS_IN_WORDS}"
        print(f"Pallas {reason}. Every op runs on XLA here, so there is no kernel to check.")
        return
    if fault := _verdict.compiler_fault():
        print(f"{fault.reason}. Until then, every op runs on XLA.")
        raise typer.Exit(1)
    room = kernel_card().shared_memory // 1024
    cause = f", as {ACT_AS} is {acting_as.value}" if acting_as.value else ""
    print(f"The kernels use {instructions().name}, and tiles that fit {room} KiB{cause}.")
    failed = set()
    for family in _trials.TRIALS:
        for name, passed, detail, _ in _verdict.check(family):
            print(f"{'ok' if passed else 'FAILED':7}{name}: {detail}", flush=True)
            if not passed:
                failed.add(family)
    if failed:
        print(f"XLA will run in place of the kernels for {' and '.join(sorted(failed))}.")
        raise typer.Exit(1)
