"""Finds every array of a module, with the names that its layer would give it on disk."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from brojax.checkpoint._torch import in_torch
from brojax.nn._layout import Layout, stored_as

LAYOUTS = "flax", "torch"
_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct
Path = tuple[str, ...]


class Found(NamedTuple):
    path: str
    variable: Any
    layouts: tuple[Layout, ...]


class Attribute:
    """Makes an array that is in no variable look like one."""

    def __init__(self, owner: Any, key: str) -> None:
        self._owner, self._key = owner, key
        self.shape, self.dtype = self.get_value().shape, self.get_value().dtype

    def get_value(self) -> Any:
        return getattr(self._owner, self._key)

    def set_value(self, value: Any) -> None:
        # nnx.eval_shape leaves it as a static tracer.
        setattr(self._owner, self._key, nnx.data(value))


class _Number:
    """Gives a shape and a dtype to a variable that holds a Python number."""

    def __init__(self, variable: nnx.Variable) -> None:
        self._variable, self.set_value = variable, variable.set_value
        self.shape, self.dtype = self.get_value().shape, self.get_value().dtype

    def get_value(self) -> Any:
        return jnp.asarray(self._variable.get_value())


def variables(module: Any, layout: str) -> list[Found]:
    """A shared variable is listed under each of its paths. Random-number state is left out."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it needs to be one of {LAYOUTS}")
    described: dict[Path, tuple[Layout, ...]] = {}
    stand_ins: dict[Any, Any] = {}

    def visit(node: Any, path: Path, name: Path, above: tuple[int, ...]) -> Iterator[Found]:
        if layout == "torch" and isinstance(node, nnx.Module):
            for key, layouts in in_torch(node).items():
                described.setdefault((*path, *key.split(".")), _under(name, layouts))
        for key, child in _children(node):
            inner = (*path, key)
            if isinstance(child, nnx.Variable):
                is_state = isinstance(child, nnx.RngState) or child.get_value() is None
                if is_state or (layout == "torch" and isinstance(child, nnx.Cache)):
                    continue
                if not hasattr(child.get_value(), "dtype"):
                    child = stand_ins.setdefault(id(child), _Number(child))
            elif isinstance(child, _ARRAYS):
                if not isinstance(node, nnx.Pytree):
                    continue
                child = stand_ins.setdefault((id(node), key), Attribute(node, key))
            else:
                # PyTorch's Sequential numbers its layers without a list's name.
                is_bare = layout == "torch" and isinstance(node, nnx.Sequential) and key == "layers"
                if id(child) not in above:
                    named = name if is_bare else (*name, key)
                    yield from visit(child, inner, named, (*above, id(child)))
                continue
            if not jnp.issubdtype(child.dtype, jax.dtypes.prng_key):
                layouts = described.get(inner) or _under(name, stored_as(key))
                yield _checked(Found(".".join(inner), child, layouts))

    return list(visit(module, (), (), (id(module),)))


def _checked(found: Found) -> Found:
    rank = len(found.variable.shape)
    for piece in found.layouts[0][:1]:
        if piece.axes is not None and len(piece.axes) != rank:
            raise ValueError(
                f"{found.path} has {rank} axes, and its layer's twin in PyTorch has "
                f"{len(piece.axes)}; hold layers in an nnx.List, and not stacked by nnx.vmap"
            )
    return found


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, nnx.Pytree):
        return [(key, x) for key, x in vars(node).items() if not key.startswith("_pytree__")]
    leaves, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(jax.tree_util.keystr(path, simple=True), x) for path, x in leaves if path]


def _under(name: Path, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    return tuple(tuple(p._replace(name=".".join((*name, p.name))) for p in x) for x in layouts)
