"""Finds the manual's pages, and the code in them."""

import inspect
import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    options: list[str]  # The words after the language.
    code: str
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(found[1], shlex.split(found[2]), found[3], text.count("\n", 0, found.start(3)))
        for found in _FENCED.finditer(text)
    ]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def commands(block):
    """The arguments of each `brojax` command in a shell block."""
    lines = block.code.replace("\\\n", " ").splitlines() if block.language == "sh" else []
    lines = [shlex.split(line, comments=True) for line in lines]
    return [words[words.index("brojax") + 1 :] for words in lines if "brojax" in words[:-1]]


def is_concrete(arguments):
    """False with a placeholder, such as MODEL, `$HOST` or `...`, or a flag that looks for hosts."""
    marks = r"[A-Z_]{3,}|\.\.\.|.*\$.*|--distributed|--coordinator.*"
    return not any(re.fullmatch(marks, word) for word in arguments)


def signature(function):
    """`inspect.signature`, which for an NNX module would show only its metaclass's `*args`."""
    return inspect.signature(function.__init__ if inspect.isclass(function) else function)
