"""A run's folder: what it began with, its records, and its latest checkpoint.

    run.json         the format version, and what identifies the model and the data
    metrics.jsonl    one record for each step
    loss.png
    checkpoints/N/   Orbax: the trained weights, the model's state and the optimiser's after step N

The place in the data is N times the batches in a step.
"""

import contextlib
import fcntl
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from brojax.checkpoint._folder import read_json
from brojax.training._batches import as_numbers, is_key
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
        else:
            (self.path / RUN).write_text(json.dumps({"format_version": FORMAT_VERSION} | identity))
        self._remove_other_checkpoints()
        remember(learner.model, identity)
        return self._records_up_to_checkpoint()

    def record(self, record: Record) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def save(self, learner: Learner, records: list[Record]) -> None:
        """The earlier checkpoint goes only once the new one is whole."""
        step = records[-1]["step"]
        if step > self.step:
            for name in (RUN, METRICS):
                with (self.path / name).open("a") as file:
                    os.fsync(file.fileno())
            self._write_checkpoint(step, _arrays(_snapshot(learner)))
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

        def restored(name: str, old: jax.Array) -> jax.Array:
            if is_key(old):
                return jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(old))
            return stored.get(name, old)

        leaves = [restored(name, old) for name, old in named_leaves(snapshot).items()]
        snapshot = jax.tree.unflatten(jax.tree.structure(snapshot), leaves)
        learner.assign(snapshot["model"])
        learner.optimizer_state = snapshot["optimizer"]

    def _records_up_to_checkpoint(self) -> list[Record]:
        """Later steps are about to be taken again, so their records go."""
        records = []
        with (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            size = 0
            for line in file if self.step else ():
                if not line.endswith(b"\n") or (record := json.loads(line))["step"] > self.step:
                    break
                records.append(record)
                size += len(line)
            file.truncate(size)
        return records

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
    """Hold the folder against other processes, which would spoil each other's checkpoints."""
    path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is training in {path}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield RunFolder(path, resume=resume)
    finally:
        os.close(descriptor)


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
