"""The trainer's step at sizes that cannot run here, and what its devices exchange."""

import functools
import math
import re

import jax
from flax import nnx

import brojax
from brojax.training._step import Learner, values

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
)


def abstract_model(config, **options):
    options = {"dtype": "bfloat16", "param_dtype": "float32"} | options
    return nnx.eval_shape(lambda: brojax.from_config(config, **options, rngs=nnx.Rngs(0)))


class AbstractStep:
    """The trainer's own programs, with AdamW, on arrays that have a place and no values."""

    def __init__(self, model, mesh):
        options = {"loss_fn": None, "trainable": nnx.Param, "clip_norm": 1.0, "remat": True}
        self.learner = learner = Learner(model, brojax.optim.adamw(1e-5), mesh=mesh, **options)
        self.weights, self.frozen, self.state = (
            self._placed(values(kind)) for kind in (learner.trained, learner.frozen, learner.state)
        )
        self.optimizer_state = self._placed(jax.eval_shape(learner.optimizer.init, self.weights))

    def bytes_on_a_device(self):
        arrays = jax.tree.leaves((self.weights, self.frozen, self.state, self.optimizer_state))
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)

    def compile(self, batch, options=None):
        """The programs that take the gradients, and those that apply them, once for each call."""
        learner, placement = self.learner, self.learner.placement
        batch = jax.tree.map(
            lambda x: _like(x, placement.row_sharding(x)), placement.laid_out(batch)
        )
        with placement.active():
            operands = None, self.weights, self.frozen, self.state, batch
            gradients, (sums, _) = _compiled(learner._add_batch, operands, options)
            operands = self.weights, self.optimizer_state, sums, sums.loss, {}, {}
            return gradients, _compiled(learner._update, operands, options)[0]

    def _placed(self, arrays):
        return jax.tree.map(_like, arrays, self.learner.placement.shardings(arrays))


def _like(array, sharding):
    weak_type = jax.typeof(array).weak_type
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=weak_type)


def _compiled(in_parts, operands, options):
    """Each part is given its operands as the parts before it would have split them."""
    programs = []
    compile_ = functools.cache(lambda part, *arrays: part.lower(*arrays).compile(options))

    def call(part, *arrays):
        programs.append(program := compile_(part, *arrays))
        return map(_like, program.out_info, program.output_shardings)

    return programs, in_parts.plan(*operands).run(jax.tree.leaves(operands), call)


def exchanged(programs):
    """The kind of each exchange between devices, and the shape of each array in it."""
    return [
        (kind, tuple(map(int, filter(None, shape.split(",")))))
        for program in programs
        for shapes, kind in _COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes)
    ]
