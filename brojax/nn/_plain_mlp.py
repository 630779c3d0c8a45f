"""The feed-forward block of the vision models."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from brojax import ops
from brojax.nn._linear import Linear


def exact_gelu(x: Array) -> Array:
    return ops.gelu(x, approximate=False)


class PlainMLP(nnx.Module):
    """Two `Linear` layers, which take `options`, with an activation between them.

    Args:
        names: the attributes that hold the two, as the checkpoint has them.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Callable[[Array], Array] = exact_gelu,
        names: tuple[str, str] = ("fc1", "fc2"),
        **options: Any,
    ) -> None:
        self.activation, self.names = activation, names
        first = Linear(features, hidden_features, **options)
        second = Linear(hidden_features, out_features or features, **options)
        setattr(self, names[0], first._named("features", "hidden"))
        setattr(self, names[1], second._named("hidden", "features"))

    def __call__(self, x: Float[Array, "*batch C"]) -> Float[Array, "*batch out"]:
        first, second = (getattr(self, name) for name in self.names)
        return second(self.activation(first(x)))
