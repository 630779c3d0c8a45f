"""How the attention layers hold ALiBi's slopes and dropout, and pass them on to the ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from brojax.ops._attention._dropout import check_dropout_rate
from brojax.ops._checks import Checks


def alibi_slopes(
    check: Checks, alibi: bool | Sequence[float], heads: int
) -> tuple[float, ...] | None:
    if isinstance(alibi, bool | np.bool_):
        if not alibi:
            return None
        # Press et al.: a geometric series for a power of two, and its midpoints for further heads.
        whole = 2 ** (heads.bit_length() - 1)
        steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
        alibi = (2 ** (-8 * steps / whole)).tolist()
    needs = f"to be True, False, or a slope for each of {heads} heads"
    check.require(np.shape(alibi) == (heads,), "alibi", f"is {alibi}", needs)
    return tuple(np.asarray(alibi, float).tolist())


def build_dropout(check: Checks, rate: float, rngs: nnx.Rngs) -> nnx.Dropout | None:
    """It holds the rate, the keys and the mode. Without dropout, a layer has no such state."""
    check_dropout_rate(check, rate)
    return nnx.data(nnx.Dropout(rate, rngs=rngs) if rate else None)


def dropout_options(dropout: Any) -> dict[str, Any]:
    if dropout is None or dropout.deterministic:
        return {}
    return {"dropout_rate": dropout.rate, "dropout_key": dropout.rngs()}
