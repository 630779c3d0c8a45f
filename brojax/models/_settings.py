"""Typed reading of config.json, with errors that name the key."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

REQUIRED: Any = object()
MOST_LAYERS = 1024  # Building a model takes time for each layer, so a typo must not hang it.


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

    def refuse(self, key: str, needs: str) -> NoReturn:
        found = json.dumps(self.values[key], default=repr) if key in self.values else "missing"
        raise ValueError(f"the config's {self.path}{key} is {found}, and brojax needs {needs}")

    def _read(self, key: str, default: Any, valid: Callable[[Any], bool], needs: str) -> Any:
        value = self.values.get(key)
        if value is None and default is not REQUIRED:
            return default
        return value if valid(value) else self.refuse(key, needs)


def _either(choices: tuple[Any, ...]) -> str:
    return " or ".join(map(json.dumps, choices))
