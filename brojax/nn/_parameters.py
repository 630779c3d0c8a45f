"""Parameters that a layer may be built without."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array


def filled(size: int, value: float, dtype: DTypeLike, *, wanted: bool = True) -> Any:
    """A parameter vector that starts at `value`, or None."""
    return nnx.Param(jnp.full(size, value, dtype)) if wanted else nnx.data(None)


def value_of(parameter: nnx.Variable | None) -> Array | None:
    return None if parameter is None else parameter[...]
