"""Holds a run to one version of the model and the adapter that it starts from."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from brojax._disk import local_path
from brojax.checkpoint._folder import CONFIG, commits_of, locate, weight_files
from brojax.sharding._hosts import from_first
from brojax.training._run_files import Found


class Pinned(NamedTuple):
    """A folder, or a hub id at one commit."""

    name: str
    commit: str | None
    folder: Path

    def stamp(self) -> list[tuple[str, int, int]]:
        """It changes if a model's folder is written to."""
        files = {name: (self.folder / name).stat() for name in (CONFIG, *weight_files(self.folder))}
        return [(name, file.st_size, file.st_mtime_ns) for name, file in files.items()]


def pin(
    name: str, revision: str | None, run: Found, patterns: Sequence[str] | None = None
) -> Pinned:
    """A branch may move. A run keeps to the commit that it began with, and all hosts to one."""
    began = None if local_path(name).is_dir() else run.commits.get(name)
    if began and revision != began and re.fullmatch("[0-9a-f]{40}", revision or ""):
        raise ValueError(
            f"cannot resume: the run began with revision {began} of {name}; leave out --revision"
        )
    folder = locate(name, began or revision, patterns=patterns)
    own = dict(commits_of(name, folder)).get(name)
    commit = from_first(own or "") or None
    if own and commit != own:
        folder = locate(name, commit, patterns=patterns)
    return Pinned(name, own and commit, folder)
