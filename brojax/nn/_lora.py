"""A linear layer with a low-rank adapter."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from brojax import ops


class LoRALinear(nnx.Module):
    """`base(x) + alpha / rank · x @ lora_a @ lora_b`, for a `Linear` of brojax or of Flax."""

    def __init__(
        self,
        base: Any,
        lora_a: Float[Array, "in rank"],
        lora_b: Float[Array, "rank out"],
        alpha: float,
    ) -> None:
        self.base, self.rank, self.alpha = base, lora_a.shape[-1], alpha
        self.in_features, self.out_features = base.in_features, base.out_features
        self.dtype = base.dtype
        self.lora_a, self.lora_b = nnx.LoRAParam(lora_a), nnx.LoRAParam(lora_b)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = self.base(x)
        narrow = ops.linear(jnp.asarray(x, y.dtype), self.lora_a[...])
        return y + ops.linear(self.alpha / self.rank * narrow, self.lora_b[...])

    @property
    def kernel(self) -> Float[Array, "in out"]:
        """The merged weight. A fused op that reads a layer's weight thus sees its adapter too."""
        kernel, factors = self.base.kernel[...], (self.lora_a[...], self.lora_b[...])
        if (mesh := jax.typeof(kernel).sharding.mesh).explicit_axes:
            # Explicit axes refuse a product over a split axis.
            factors = jax.reshard(factors, jax.NamedSharding(mesh, jax.P()))
        change = self.alpha / self.rank * jnp.matmul(*factors, precision="highest")
        return (kernel + change).astype(kernel.dtype)

    @property
    def bias(self) -> Any:
        return self.base.bias

    @property
    def _on_disk(self) -> NoReturn:
        raise ValueError(
            "the model has LoRA adapters, for which a model's folder has no place; call "
            "merge_lora first, or write them alone with save_lora"
        )
