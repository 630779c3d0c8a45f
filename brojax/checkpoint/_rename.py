"""From the name that a module gives a tensor to the place of that tensor in a file."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from brojax.checkpoint._mismatch import nearest


@dataclasses.dataclass(frozen=True)
class StoredAs:
    """A result of `rename`, for a tensor that differs in the file by more than its name.

    Args:
        name: the new name, as a plain string would give it. By default the name stays.
        transpose: the file has the last two axes swapped. A vector, such as a bias, is unaffected.
        part: the file joins several tensors under this name, and this one comes at that place,
            counted from 0. Their sizes may differ.
        axis: along which they are joined, before any `transpose`. With `layout="torch"`, axis 0
            holds a layer's outputs.
        shape: the file has it reshaped to this, before any `transpose`. One size may be -1.
        copies: whole names under which the file may hold it too, as with a tied head. A load
            needs one of them, and a save writes all.
    """

    name: str | None = None
    _: dataclasses.KW_ONLY
    transpose: bool = False
    part: int | None = None
    axis: int = 0
    shape: Sequence[int] | None = None
    copies: Sequence[str] = ()


Target = str | StoredAs | Sequence[str | StoredAs]
Rename = Callable[[str], Target] | Mapping[str, Any]


class Renamer:
    """Applies a `rename`, and remembers which of a mapping's keys it has had no use for."""

    def __init__(self, rename: Rename | None, names: Collection[str] = ()) -> None:
        if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
            raise TypeError(f"rename is a {type(rename).__name__}; it needs a function or a dict")
        self._function = None if isinstance(rename, Mapping) else rename
        self._rules = rename if isinstance(rename, Mapping) else {}
        self._names, self._unused = names, set(self._rules)
        self._by_first_part: dict[str, list[tuple[str, list[str]]]] = {}
        if strange := [key for key in self._rules if not isinstance(key, str)]:
            raise TypeError(f"rename has the key {strange[0]!r}; its keys need to be strings")
        for key in sorted(self._rules, key=lambda key: (-len(_parts(key)), -len(key))):
            if key not in names and (parts := _parts(key)):
                self._by_first_part.setdefault(parts[0], []).append((key, parts))

    def __call__(self, name: str) -> list[StoredAs]:
        """Where the tensor lies: in one place, cut into several, or in none."""
        if self._function is not None:
            targets = _targets(self._function(name), name)
            return [dataclasses.replace(x, name=x.name or name) for x in targets]
        steps = [(name, name)] if name in self._rules else list(self._steps(name.split(".")))
        if "" in self._rules and not _is_prefix(steps[0][0] or ""):
            steps.insert(0, ("", ""))
        found: list[tuple[list[str], dict[str, Any]]] = [([], {})]
        for key, text in steps:
            choices = [(text, {})] if key is None else [_said(x, text) for x in self._use(key)]
            found = [([*words, new], how | more) for words, how in found for new, more in choices]
        return [StoredAs(".".join(filter(None, words)), **how) for words, how in found]

    def require_all_used(self) -> None:
        if self._unused:
            key = min(self._unused)
            near = nearest(key, self._names) or sorted(self._names)[:3]
            raise ValueError(
                f"rename has the key {key!r}, which applies to no tensor; a key is made of whole "
                f"parts of the module's names, such as {', '.join(near)}"
            )

    def _steps(self, parts: list[str]) -> Iterator[tuple[str | None, str]]:
        """Cut a name into runs of parts, each with the longest key that matches it, or None."""
        at = 0
        while at < len(parts):
            matches = (
                (key, run)
                for key, run in self._by_first_part.get(parts[at], ())
                if parts[at : at + len(run)] == run and _may_start_at(key, at)
            )
            key, run = next(matches, (None, parts[at : at + 1]))
            yield key, ".".join(run)
            at += len(run)

    def _use(self, key: str) -> list[StoredAs]:
        self._unused.discard(key)
        return [] if self._rules[key] is None else _targets(self._rules[key], key)


def renamed(name: str, rename: Rename) -> str:
    """The new name of a tensor or a layer that `rename` keeps in one piece."""
    (target,) = Renamer(rename)(name.removesuffix("."))
    return f"{target.name}{'.' * name.endswith('.')}"


def _targets(result: Any, name: str) -> list[StoredAs]:
    results = result if isinstance(result, tuple | list) else [result]
    if not results or not all(isinstance(x, str | StoredAs) for x in results):
        raise TypeError(
            f"rename gives {result!r} for {name}; it needs to give a name, a StoredAs or a tuple "
            "of those"
        )
    return [StoredAs(x) if isinstance(x, str) else x for x in results]


def _said(target: StoredAs, text: str) -> tuple[str, dict[str, Any]]:
    """What takes the place of `text` in a name, and the options that the target sets."""
    options = {key: value for key, value in vars(target).items() if value != getattr(StoredAs, key)}
    return options.pop("name", text).strip("."), options


def _parts(key: str) -> list[str]:
    return [part for part in key.split(".") if part]


def _may_start_at(key: str, at: int) -> bool:
    return at == 0 if _is_prefix(key) else at > 0 or not key.startswith(".")


def _is_prefix(key: str) -> bool:
    return key.endswith(".") and not key.startswith(".")
