"""A module's variables and their values, by name."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

Named = dict[str, Any]  # By path of attributes, such as `layers.0.kernel`.


def named_variables(model: nnx.Module) -> list[tuple[str, tuple[Any, ...], nnx.Variable]]:
    return [
        (".".join(map(str, path)), path, node)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
    ]


def values(variables: Mapping[str, nnx.Variable]) -> Named:
    return {name: variable.get_raw_value() for name, variable in variables.items()}
