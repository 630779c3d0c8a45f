"""A run's folder: what it began with, its records, and its latest checkpoint.

    run.json         the format version, and what identifies the model and the data
    metrics.jsonl    one record for each step
    loss.png
    checkpoints/N/   Orbax: the trained weights, the model's state and the optimiser's after step N

The place in the data is N times the batches in a step. Of several hosts, each writes its part of a
checkpoint, and the first all the rest.
"""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from brojax._hosts import from_each, is_first, together
from brojax.checkpoint._atomic import flush
from brojax.checkpoint._folder import read_json
from brojax.training._batches import as_numbers, from_numbers, is_key
from brojax.training._identity import Identity, difference, named_leaves, remember
from brojax.training._progress import Record, plot_losses
from brojax.training._step import Learner, values

FORMAT_VERSION = 1
RUN, METRICS, PLOT, CHECKPOINTS = "run.json", "metrics.jsonl", "loss.png", "checkpoints"


class RunFolder:
    """`step` is that of the latest checkpoint, and 0 if there is none."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path, self.step = path, latest_step(path, resume=resume)

    def begin(self, learner: Learner, identity: Identity) -> list[Record]:
        """Start a run, or restore `learner` from the one here. Return the records so far."""
        if self.step:
            began = read_json(self.path / RUN)
            if what := difference(began, identity, learner.model):
                raise ValueError(f"cannot resume: the run in {self.path} began with {what}")
            self._restore(learner)
            identity = began
        remember(learner.model, identity)
        with together():
            lines = self._lines_up_to_checkpoint()
            if is_first():
                if not self.step:
                    run = {"format_version": FORMAT_VERSION} | identity
                    (self.path / RUN).write_text(json.dumps(run))
                self._remove_other_checkpoints()
                with (self.path / METRICS).open("ab") as file:
                    file.truncate(sum(map(len, lines)))  # The later steps are taken again.
        return list(map(json.loads, lines))

    def record(self, record: Record) -> None:
        if is_first():
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(record) + "\n")

    def save(self, learner: Learner, records: list[Record]) -> None:
        """The earlier checkpoint goes only once the new one is whole."""
        step = records[-1]["step"]
        if step > self.step:
            with together():
                for name in (RUN, METRICS) if is_first() else ():
                    flush(self.path / name)
            self._write_checkpoint(step, _arrays(_snapshot(learner)))
        with together():
            if is_first():
                plot_losses(records, self.path / PLOT)

    def _write_checkpoint(self, step: int, arrays: dict[str, jax.Array]) -> None:
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._checkpoint(step), arrays)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
            kept = f"; that of step {self.step} is whole" if self.step else ""
            reason = str(error).split(" [")[0]
            raise OSError(
                f"could not save the checkpoint of step {step} ({reason}){kept}"
            ) from error
        finally:
            self.step = latest_step(self.path, resume=True)
            if is_first():
                self._remove_other_checkpoints()

    def _restore(self, learner: Learner) -> None:
        snapshot = _snapshot(learner)
        wanted = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in _arrays(snapshot).items()
        }
        # Restoring would otherwise hold the optimiser's state twice.
        for array in jax.tree.leaves(learner.optimizer_state):
            if array.size and not is_key(array):
                array.delete()
        try:
            with _checkpointer() as checkpointer:
                stored = checkpointer.restore(self._checkpoint(self.step), wanted)
        except Exception as error:  # Orbax raises the base class for a file that it cannot read.
            reason = str(error).split(" [")[0]
            raise OSError(f"{self._checkpoint(self.step)} is damaged ({reason})") from error
        leaves = [
            from_numbers(stored[name], old) if name in stored else old
            for name, old in named_leaves(snapshot).items()
        ]
        snapshot = jax.tree.unflatten(jax.tree.structure(snapshot), leaves)
        learner.assign(snapshot["model"])
        learner.optimizer_state = snapshot["optimizer"]

    def _lines_up_to_checkpoint(self) -> list[bytes]:
        def is_kept(line: bytes) -> bool:
            return line.endswith(b"\n") and json.loads(line)["step"] <= self.step

        if not (self.step and (self.path / METRICS).exists()):
            return []
        with (self.path / METRICS).open("rb") as file:
            return list(itertools.takewhile(is_kept, file))

    def _checkpoint(self, step: int) -> Path:
        return self.path.resolve() / CHECKPOINTS / str(step)

    def _remove_other_checkpoints(self) -> None:
        """Those are the older ones, and what a save that was killed left."""
        for path in (self.path / CHECKPOINTS).glob("*"):
            ours = path.name.partition(".orbax-checkpoint-tmp")[0].isdecimal()
            if ours and path.name != str(self.step):
                shutil.rmtree(path, ignore_errors=True)


def latest_step(path: Path, *, resume: bool) -> int:
    """The step at which a run in this folder starts. It raises if none may."""
    names = [entry.name for entry in (path / CHECKPOINTS).glob("*")]
    step = max((int(name) for name in names if name.isdecimal()), default=0)
    if step and not resume:
        raise FileExistsError(
            f"{path} holds a run, saved at step {step}; resume it, or choose another folder"
        )
    if step and (version := read_json(path / RUN).get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"the run in {path} has format version {version}, and this brojax reads version "
            f"{FORMAT_VERSION}; upgrade brojax"
        )
    return step


@contextlib.contextmanager
def opened(path: Path, *, resume: bool) -> Iterator[RunFolder]:
    with contextlib.ExitStack() as stack:
        with together():
            if is_first():
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(path))
        if jax.process_count() > 1:
            _require_shared(path)
        with together():
            run = RunFolder(path, resume=resume)
        if len(set(steps := from_each(run.step))) > 1:
            raise OSError(f"the hosts see checkpoints of the steps {steps} in {path}; try again")
        yield run


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the folder against other runs, which would spoil each other's checkpoints."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is training in {path}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


def _require_shared(path: Path) -> None:
    """On disks of their own, the hosts would each hold a useless part of a checkpoint."""
    mark = path / f".mark-{from_each(secrets.randbits(31))[0]}"
    with together():
        if is_first():
            mark.touch()
    seen = from_each(mark.exists())
    if is_first():
        mark.unlink()
    if not all(seen):
        raise ValueError(
            f"host {seen.index(0)} does not see what host 0 writes in {path}; a run needs a folder "
            "that all hosts share"
        )


def _snapshot(learner: Learner) -> dict[str, Any]:
    return {"model": values(learner.trained | learner.state), "optimizer": learner.optimizer_state}


def _arrays(snapshot: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: as_numbers(leaf) for name, leaf in named_leaves(snapshot).items() if leaf.size}


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    with warnings.catch_warnings():
        # Orbax uses names that the newest JAX deprecates, which no user can act on.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        import orbax.checkpoint as ocp

        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            yield checkpointer
