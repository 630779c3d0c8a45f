"""The package's every use of JAX's private modules, and every difference between JAX versions."""

from typing import Any, NamedTuple

import jax

# Earlier releases can neither interpret nor race-check the kernels, so nothing vouches for them.
PALLAS_JAX_VERSION = "0.11.2"
HAS_PALLAS = jax.__version_info__ >= tuple(map(int, PALLAS_JAX_VERSION.split(".")))


def read_only_ref(transforms: tuple[Any, ...] = ()) -> Any:
    """The type of a ref that inline Mosaic code only reads. JAX 0.11 cannot say so."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    return RefType(transforms, **({"write": False} if hasattr(RefType, "write") else {}))


class CudaVersions(NamedTuple):
    driver: int  # As 1000·major + 10·minor.
    runtime: int
    ptx: int  # The newest PTX that the compiler in use takes, as 10·major + minor.
    folder: str | None  # Of the toolkit that JAX found.


def cuda_versions() -> CudaVersions:
    """It needs JAX's CUDA plugin."""
    from jax._src import lib
    from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext

    versions: Any = lib.cuda_versions
    driver, runtime = versions.cuda_driver_get_version(), versions.cuda_runtime_get_version()
    return CudaVersions(driver, runtime, _mosaic_gpu_ext._get_ptxas_isa_version(), lib.cuda_path)
