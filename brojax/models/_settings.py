"""Typed reading of config.json, with errors that name the key."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from flax.core import FrozenDict

REQUIRED: Any = object()
MOST_LAYERS = 1024  # Building a model takes time for each layer, so a typo must not hang it.
_PLAIN: dict[Any, tuple[Any, str]] = {
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
    str: ((str,), "text"),
}


class Settings:
    """One object of a config. A key that is absent or null takes the default that is passed."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values, self.path = values, path

    def section(self, key: str) -> "Settings":
        values = self._read(key, {}, lambda value: isinstance(value, Mapping), "an object")
        return Settings(values, f"{self.path}{key}.")

    def size(self, key: str, default: Any = REQUIRED) -> Any:
        return self._read(key, default, lambda v: type(v) is int and v > 0, "a positive integer")

    def depth(self, key: str, default: Any = REQUIRED) -> int:
        if (layers := self.size(key, default)) > MOST_LAYERS:
            self.refuse(key, f"at most {MOST_LAYERS}")
        return layers

    def integer(self, key: str, default: Any = REQUIRED) -> Any:
        return self._read(key, default, lambda value: type(value) is int, "an integer")

    def integers(self, key: str, default: Any = REQUIRED) -> tuple[int, ...]:
        """A list of integers, for which a single one may stand."""

        def as_tuple(value: Any) -> tuple[int, ...]:
            return tuple(value) if isinstance(value, list | tuple) else (value,)

        def valid(value: Any) -> bool:
            return all(type(item) is int for item in as_tuple(value))

        return as_tuple(self._read(key, default, valid, "a list of integers"))

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return self._read(key, default, valid, "a number that is not negative")

    def rate(self, key: str) -> float:
        """Of dropout, and so 0 by default."""
        rate = self.number(key, 0.0)
        return float(rate) if rate < 1 else self.refuse(key, "a number below 1")

    def flag(self, key: str, default: bool = False) -> bool:
        return self._read(key, default, lambda value: type(value) is bool, "true or false")

    def one_of(self, key: str, *choices: Any) -> Any:
        """The first choice is the default."""
        return self._read(key, choices[0], choices.__contains__, _either(choices))

    def one_for_each(self, key: str, default: list[Any], *choices: Any) -> list[Any]:
        """A list of choices, as long as the default."""

        def valid(value: Any) -> bool:
            fits = isinstance(value, list | tuple) and len(value) == len(default)
            return fits and all(item in choices for item in value)

        return self._read(key, default, valid, f"a list of {len(default)}, each {_either(choices)}")

    def fill(self, cls: Any) -> Any:
        """Build a dataclass from the keys that its fields name."""
        kinds, values = typing.get_type_hints(cls), {}
        for field in dataclasses.fields(cls):
            is_required = field.default is field.default_factory  # Both are then MISSING.
            if field.init and (is_required or self.values.get(field.name) is not None):
                values[field.name] = self._typed(field.name, kinds[field.name])
        return cls(**values)

    def _typed(self, key: str, kind: Any) -> Any:
        origin, choices = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing.Union, types.UnionType) and choices[1:] == (type(None),):
            return None if self.values.get(key) is None else self._typed(key, choices[0])
        if dataclasses.is_dataclass(kind):
            return self.section(key).fill(kind)
        if origin is Literal:
            return self._read(key, REQUIRED, choices.__contains__, _either(choices))
        if kind == tuple[int, ...]:
            return self.integers(key)
        allowed, needs = _PLAIN.get(kind, (None, "a value"))

        def valid(value: Any) -> bool:
            return value is not None if allowed is None else type(value) in allowed

        return _hashable(self._read(key, REQUIRED, valid, needs))

    def refuse(self, key: str, needs: str) -> NoReturn:
        found = json.dumps(self.values[key], default=repr) if key in self.values else "missing"
        raise ValueError(f"the config's {self.path}{key} is {found}, and brojax needs {needs}")

    def _read(self, key: str, default: Any, valid: Callable[[Any], bool], needs: str) -> Any:
        value = self.values.get(key)
        if value is None and default is not REQUIRED:
            return default
        return value if valid(value) else self.refuse(key, needs)


def _hashable(value: Any) -> Any:
    """A config is a static argument of compiled programs."""
    if isinstance(value, Mapping):
        return FrozenDict({key: _hashable(item) for key, item in value.items()})
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _either(choices: tuple[Any, ...]) -> str:
    return " or ".join(map(json.dumps, choices))
