"""optax optimisers whose state is float32, whatever the dtype of the parameters."""

from brojax.optim._optimizers import adam, adamw, sgd

__all__ = ["adam", "adamw", "sgd"]
