"""What an optimiser's `update` takes beside the gradient: the loss, or a function for it."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

_FUNCTIONS = {"value_fn", "obj_fn", "grad_fn"}
_OFFERED = {"value", "grad"} | _FUNCTIONS
_COMPLAINT = re.compile(r"required keyword-only argument|must be provided")


class ExtraArguments:
    """Each is passed once the optimiser has asked for it.

    They cannot all be passed, since line searches refuse those that they do not know. Nor does a
    signature show them, since `optax.chain` hides it.
    """

    def __init__(self) -> None:
        self._asked: set[str] = set()

    @property
    def call_the_loss(self) -> bool:
        return bool(self._asked & _FUNCTIONS)

    def found_by(self, update: Callable[[], Any]) -> Any:
        """The result of `update`. An optimiser complains as it is traced, before it runs."""
        while True:
            try:
                return update()
            except (TypeError, ValueError) as error:
                named = _OFFERED.intersection(re.findall(r"\w+", str(error)))
                if not _COMPLAINT.search(str(error)) or named <= self._asked:
                    raise
                self._asked |= named

    def given(
        self, value: Array, gradient: Callable[[], Any], loss_at: Callable[[Any], Array]
    ) -> dict[str, Any]:
        offered = {
            "value": value,
            "grad": gradient() if "grad" in self._asked else None,
            "value_fn": loss_at,
            "obj_fn": loss_at,
            "grad_fn": lambda weights, _: jax.grad(loss_at)(weights),
        }
        return {name: offered[name] for name in self._asked}
