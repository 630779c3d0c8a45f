"""The trainer's step at sizes that cannot run here, and what its devices exchange."""

import re

from flax import nnx

import brojax
from brojax.training._rehearsal import Rehearsal
from brojax.training._step import Learner

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
)


def abstract_model(config, **options):
    options = {"dtype": "bfloat16", "param_dtype": "float32"} | options
    return nnx.eval_shape(lambda: brojax.from_config(config, **options, rngs=nnx.Rngs(0)))


def rehearsal(model, mesh):
    """The trainer's own programs, with AdamW."""
    options = {"loss_fn": None, "trainable": nnx.Param, "clip_norm": 1.0, "remat": True}
    return Rehearsal(Learner(model, brojax.optim.adamw(1e-5), mesh=mesh, **options))


def exchanged(programs):
    """The kind of each exchange between devices, and the shape of each array in it."""
    return [
        (kind, tuple(map(int, filter(None, shape.split(",")))))
        for program in programs
        for shapes, kind in _COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes)
    ]
