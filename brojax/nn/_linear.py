"""Dense layers."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from brojax import ops
from brojax.nn._layout import OnDisk, stored_as
from brojax.nn._parameters import filled, value_of
from brojax.ops._dense import project_transposed
from brojax.sharding import on_auto_axes


class Linear(nnx.Module):
    """`x @ kernel + bias`, computed in `dtype`, or in the dtype of x if that is None."""

    _on_disk: ClassVar[OnDisk] = {"kernel": stored_as("weight", axes=(1, 0))}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer = jax.nn.initializers.xavier_uniform(),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        self.kernel = nnx.Param(
            kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        )
        self.bias = filled(out_features, 0, param_dtype, wanted=use_bias)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        return ops.linear(jnp.asarray(x, self.dtype), self.kernel[...], value_of(self.bias))

    def _named(self, inputs: str, outputs: str) -> Self:
        """Name the weights' axes, which say how a mesh may split them."""
        self.kernel.set_metadata("axes", (inputs, outputs))
        if self.bias is not None:
            self.bias.set_metadata("axes", (outputs,))
        return self


class Embed(nnx.Module):
    """A table of vectors, looked up by id and returned in `dtype`, or as stored if that is None."""

    _on_disk: ClassVar[OnDisk] = {"embedding": stored_as("weight")}

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        embedding_init: Initializer = jax.nn.initializers.variance_scaling(
            1.0, "fan_in", "normal", out_axis=0
        ),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings, self.features, self.dtype = num_embeddings, features, dtype
        table = embedding_init(rngs.params(), (num_embeddings, features), param_dtype)
        self.embedding = nnx.Param(table, axes=("vocabulary", "features"))

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch C"]:
        return jnp.asarray(ops.embedding(self.embedding[...], ids), self.dtype)

    def attend(self, query: Float[Array, "*batch C"]) -> Float[Array, "*batch V"]:
        """The dot product of `query` with every vector: the logits of a tied output head."""
        query = jnp.asarray(query, self.dtype)
        return on_auto_axes(project_transposed, query, self.embedding[...], like=query)
