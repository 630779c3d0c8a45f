"""What every command that runs a model sets up first."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub id or folder.")]
# What a command reports in one line, with no traceback.
USERS_ERRORS = (ValueError, OSError, NotImplementedError, FloatingPointError)


@contextlib.contextmanager
def runtime() -> Iterator[str]:
    """Cache compiled programs on disk, settle the implementation, and yield the compute type."""
    import jax

    from brojax import ops
    from brojax._hosts import from_each
    from brojax.ops._implementation import default_implementation
    from brojax.ops._self_check import check_kernels

    # Only host 0 would fill its cache, and on GPUs the others would wait for it to compile.
    if jax.config.jax_compilation_cache_dir is None and jax.process_count() == 1:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "brojax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    implementation = default_implementation()
    if implementation == "pallas":
        note("Checking the Pallas kernels against XLA on this card.")
        if fault := next((outcome for outcome in check_kernels() if not outcome.passed), None):
            note(f"A kernel disagrees ({fault.name}: {fault.detail}), so XLA is used instead.")
            implementation = "xla"
    if any(from_each(implementation == "xla")):  # All hosts have to run one program.
        implementation = "xla"
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    note(f"{jax.local_devices()[0].device_kind}, {dtype}, {implementation} implementation")
    with ops.use_implementation(implementation):
        yield dtype


def note(text: str) -> None:
    print(text, file=sys.stderr)
