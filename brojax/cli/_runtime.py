"""What every command that runs a model sets up first."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from brojax._cache import cache_folder
from brojax._terminal import printable

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub id or folder.")]


@contextlib.contextmanager
def runtime() -> Iterator[str]:
    """Cache compiled programs on disk, settle which kernels run, and yield the compute type."""
    import jax

    from brojax._target import target
    from brojax.ops._self_check._verdict import sound_families

    # Only host 0 would fill its cache, and on GPUs the others would wait for it to compile.
    if jax.config.jax_compilation_cache_dir is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    kernels = sound_families()
    implementation = f"pallas for {', '.join(kernels)}" if kernels else "xla implementation"
    dtype = "float32" if target().is_cpu else "bfloat16"
    note(f"{jax.local_devices()[0].device_kind}, {dtype}, {implementation}")
    yield dtype


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)
