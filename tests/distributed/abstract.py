"""The trainer's step at sizes that cannot run here, and what its devices exchange."""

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

    def lower(self, batch):
        """The program that takes the gradients, and those that apply them."""
        learner, placement = self.learner, self.learner.placement
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement.row_sharding(x)),
            placement.laid_out(batch),
        )
        with placement.active():
            gradients = learner._add_batch.lower(None, self.weights, self.frozen, self.state, batch)
            sums = self._placed(gradients.out_info[0])
            operands = self.weights, self.optimizer_state, sums, sums.loss, {}, {}
            parts, leaves = learner._update.plan(*operands)[0], jax.tree.leaves(operands)
            distinct = {part.program: [leaves[i] for i in part.operands] for part in parts}
            return gradients, [program.lower(*arrays) for program, arrays in distinct.items()]

    def _placed(self, arrays):
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            arrays,
            self.learner.placement.shardings(arrays),
        )


def exchanged(hlo):
    """The kind of each exchange between devices, and the shape of each array in it."""
    return [
        (kind, tuple(map(int, filter(None, shape.split(",")))))
        for shapes, kind in _COLLECTIVE.findall(hlo)
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes)
    ]
