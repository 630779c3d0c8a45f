"""Every use of JAX's private modules, and every difference between JAX versions."""

import jax

# Earlier releases can neither interpret nor race-check the kernels, so nothing vouches for them.
PALLAS_JAX_VERSION = "0.11.2"
HAS_PALLAS = jax.__version_info__ >= tuple(map(int, PALLAS_JAX_VERSION.split(".")))
