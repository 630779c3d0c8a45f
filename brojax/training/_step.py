"""The jitted programs that train a module: gradients, their update, and the held-out loss.

The gradients and the update are separate programs, so a batch of a new shape compiles only the
first, and the batches of one step may differ in shape.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from brojax.adapters._frozen import chosen_to_train
from brojax.models._blocks import rematerializing
from brojax.models._pretrained import Carried, Pretrained, loss_method, pretrained_in
from brojax.nn._int8 import Quantized
from brojax.sharding import gathered
from brojax.training._batches import read_together, size_of
from brojax.training._cuts import at_calls, by_names, in_blocks
from brojax.training._in_parts import InParts
from brojax.training._placement import Placement
from brojax.training._stopping import uninterrupted

LossFn = Callable[[Any, Any], Any]
Named = dict[str, Any]  # By path of attributes, such as `layers.0.kernel`.


class Sums(NamedTuple):
    """What the batches of one step add up to."""

    loss: Float[Array, ""]
    weight: Float[Array, ""]  # The counts that the losses came with.
    size: Float[Array, ""]  # In tokens or in examples.
    gradients: Named


class Learner:
    """Updates the variables of `model` in place.

    They are of three kinds: `trained` weights, `frozen` ones, and the `state` that a forward pass
    may change, such as random keys and batch statistics.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        *,
        loss_fn: LossFn | None,
        trainable: nnx.filterlib.Filter,
        mesh: jax.sharding.Mesh | None,
        clip_norm: float | None,
        remat: bool,
    ) -> None:
        self.model, self.optimizer, self.clip_norm, self.remat = model, optimizer, clip_norm, remat
        self.loss_fn = loss_fn or _own_loss(model)
        self.trained, self.frozen, self.state = _sort_variables(model, trainable)
        self.variables = self.trained | self.frozen | self.state
        self.placement = Placement(mesh, self.variables, pretrained_in(model))
        self.optimizer_state: Any = None
        self._add_batch = InParts(self._with_batch, at_calls, donated=(0,))
        self._update = InParts(self._updated, by_names, donated=(0, 1))
        self._held_out = InParts(functools.partial(self._terms, training=False), at_calls)

    def __enter__(self) -> "Learner":
        """Put the variables in their places, one at a time, and start the optimiser."""
        self._ways_back = {
            name: jax.tree.map(functools.partial(self.placement.way_back, name), value)
            for name, value in values(self.variables).items()
        }
        for name, variable in self.variables.items():
            place = functools.partial(self._placed, name)
            variable.set_raw_value(jax.tree.map(place, variable.get_raw_value()))
        self._zeros = self._placed_jit(_zero_sums)
        with self.placement.active():
            self.optimizer_state = self._placed_jit(self.optimizer.init)(values(self.trained))
        self._began_bounded = self._is_bounded()
        return self

    def __exit__(self, *exception: object) -> None:
        self.optimizer_state = None
        for name, variable in self.variables.items():
            value = jax.tree.map(_moved, variable.get_raw_value(), self._ways_back[name])
            variable.set_raw_value(value)

    def step(self, batches: Sequence[Any]) -> dict[str, Array]:
        """Start one update, and return its measurements without waiting for them."""
        weights, before = values(self.trained), values(self.state)
        sums, changes = self._sums(batches)
        # Each part of the update overwrites some of the weights, so it may not end halfway.
        with self.placement.active(), uninterrupted():
            before, norm = {name: before[name] for name in changes}, _norm(sums.gradients)
            (weights, self.optimizer_state, changes), measured = self._update(
                weights, self.optimizer_state, sums, norm, before, changes
            )
            self.assign(weights | changes)
        return measured

    def is_sound(self, batches: Sequence[Any]) -> bool:
        """Whether the weights and their loss are finite. It changes and compiles nothing."""
        # A norm layer turns huge weights into zeros, whose loss is finite.
        if self._began_bounded and not self._is_bounded():
            return False
        return math.isfinite(self._sums(batches)[0].loss)

    def mean_loss(self, batches: Iterable[Any]) -> float:
        """The loss over all of `batches`, with the model in evaluation mode."""
        current, terms = values(self.variables), []
        for batch in map(
            self.placement.put_batch, read_together(self.placement.own_share(batches))
        ):
            with self.placement.active():
                terms.append(self._held_out(current, batch)[0])
        count = sum(float(count) for _, count in terms)
        if not count:
            raise ValueError("train: eval_data holds no target to take a loss on")
        return sum(float(loss) for loss, _ in terms) / count

    def assign(self, new_values: Named) -> None:
        for name, value in new_values.items():
            self.variables[name].set_raw_value(value)

    def _is_bounded(self) -> bool:
        with self.placement.active():
            return math.isfinite(_norm(values(self.trained)))

    def _sums(self, batches: Sequence[Any]) -> tuple[Sums, Named]:
        """With the state that the batches changed."""
        weights, frozen, state = values(self.trained), values(self.frozen), values(self.state)
        batches = [self.placement.put_batch(batch) for batch in batches]
        with self.placement.active():
            sums: Any = self._zeros(weights) if len(batches) > 1 else None
            changes: Named = {}
            for batch in batches:
                sums, changed = self._add_batch(sums, weights, frozen, state | changes, batch)
                changes |= changed
        return sums, changes

    def _placed(self, name: str, value: Any) -> Array:
        trained = name in self.trained
        if not isinstance(value, jax.Array) or jax.typeof(value).weak_type:
            value = jnp.asarray(value, jnp.asarray(value).dtype)
        if trained:  # 16-bit weights swallow small steps.
            value = value.astype(jnp.promote_types(value.dtype, jnp.float32))
        # A step overwrites trained weights, and the caller may still hold the arrays they were.
        value = jnp.copy(value) if trained else value
        return jax.block_until_ready(self.placement.put_weight(name, value))

    def _placed_jit(self, function: Callable[[Named], Any]) -> Callable[[Named], Any]:
        with self.placement.active():
            shapes = jax.eval_shape(function, values(self.trained))
        return jax.jit(function, out_shardings=self.placement.shardings(shapes))

    def _terms(self, given: Named, batch: Any, *, training: bool) -> tuple[Any, Named]:
        """The loss's `(sum, count)` on a copy of the model, and the state that it changed."""
        model = nnx.clone(self.model)
        copies = {name: variable for name, _, variable in named_variables(model)}
        blocks = model._block_lists if isinstance(model, Pretrained) else ("",)
        # A block gathers its own weights when it runs. Those of other models are left to XLA.
        given = {name: x if name.startswith(blocks) else gathered(x) for name, x in given.items()}
        for name, value in given.items():
            copies[name].set_raw_value(value)
        for name, spec in self.placement.split_by_hand.items():
            copies[name].set_metadata("out_sharding", spec)  # Where `run_block` looks for it.
        model.train() if training else model.eval()
        with rematerializing(self.remat and training):
            terms = _as_terms(self.loss_fn(model, batch))
        after = {name: copies[name].get_raw_value() for name in self.state if training}
        changed = {
            name: jax.tree.map(_typed_like, value, given[name])
            for name, value in after.items()
            if value is not given[name]
        }
        return terms, changed

    def _with_batch(
        self, sums: Sums | None, weights: Named, frozen: Named, state: Named, batch: Any
    ) -> tuple[Sums, Named]:
        def loss(weights: Named) -> tuple[Array, tuple[Array, Named]]:
            (total, count), changed = self._terms(weights | frozen | state, batch, training=True)
            return total, (count, changed)

        (total, (count, changed)), gradients = jax.value_and_grad(loss, has_aux=True)(weights)
        new = Sums(total, count, size_of(batch), jax.tree.map(jnp.conj, gradients))
        new = new if sums is None else jax.tree.map(jnp.add, sums, new)
        return self.placement.constrain((new, changed))

    def _updated(
        self,
        weights: Named,
        optimizer_state: Any,
        sums: Sums,
        norm: Array,
        before: Named,
        after: Named,
    ) -> tuple[tuple[Named, Any, Named], dict[str, Array]]:
        # Dividing only now weighs each batch by its count.
        scale = 1 / jnp.where(sums.weight > 0, sums.weight, 1)
        loss, norm = scale * sums.loss, scale * norm
        if self.clip_norm is not None:
            scale *= jnp.minimum(1, self.clip_norm / norm)
        gradients = jax.tree.map(lambda g: scale * g, sums.gradients)
        updates, new_state = self.optimizer.update(gradients, optimizer_state, weights)

        usable = jnp.isfinite(loss) & jnp.isfinite(norm) & (sums.weight > 0)
        kept = jax.tree.map(
            lambda new, old: jnp.where(usable, _typed_like(new, old), old),
            (optax.apply_updates(weights, updates), new_state, after),
            (weights, optimizer_state, before),
        )
        measured = {"loss": loss, "grad_norm": norm, "count": sums.weight, "size": sums.size}
        return self.placement.constrain(kept), measured | _learning_rate(new_state)


def named_variables(model: nnx.Module) -> list[tuple[str, tuple[Any, ...], nnx.Variable]]:
    return [
        (".".join(map(str, path)), path, node)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
    ]


def values(variables: Mapping[str, nnx.Variable]) -> Named:
    return {name: variable.get_raw_value() for name, variable in variables.items()}


def _sort_variables(model: nnx.Module, trainable: nnx.filterlib.Filter) -> tuple[Named, ...]:
    chosen = chosen_to_train(model, trainable)
    trained, frozen, state = {}, {}, {}
    for name, path, variable in named_variables(model):
        if chosen(path, variable):
            trained[name] = variable
        elif isinstance(variable, nnx.Param | Carried | Quantized):
            frozen[name] = variable
        else:
            state[name] = variable
    if not trained:
        raise ValueError(f"train: trainable is {trainable}, which leaves no nnx.Param to train")
    return trained, frozen, state


def _own_loss(model: nnx.Module) -> LossFn:
    method = loss_method(model)
    if not hasattr(model, method):
        raise TypeError(f"train: {type(model).__name__} has no method loss; pass a loss_fn")

    def loss(model: nnx.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"train: a batch is a {type(batch).__name__}; without a loss_fn it needs to be a "
                "dict of the arguments of model.loss"
            )
        return getattr(model, method)(**batch)

    return loss


def _as_terms(result: Any) -> tuple[Array, Array]:
    terms = result if isinstance(result, tuple) else (result, 1)
    if len(terms) != 2 or not all(jnp.isscalar(term) for term in terms):
        raise TypeError(
            f"train: the loss has the shape {jax.tree.map(jnp.shape, result)}; it needs to be a "
            "scalar, or a pair of scalars (sum, count)"
        )
    return jnp.asarray(terms[0], jnp.float32), jnp.asarray(terms[1], jnp.float32)


def _norm(arrays: Named) -> Array:
    """Block by block, so that like blocks share a program."""
    return _root_of_sum([_sum_of_squares(block) for block in in_blocks(arrays)])


_sum_of_squares = jax.jit(functools.partial(optax.tree.norm, squared=True))
_root_of_sum = jax.jit(lambda squares: jnp.sqrt(jnp.stack(squares).sum()))


def _zero_sums(weights: Named) -> Sums:
    return Sums(jnp.float32(0), jnp.float32(0), jnp.float32(0), optax.tree.zeros_like(weights))


def _moved(weight: Array, sharding: Any) -> Array:
    return weight if sharding is None or weight.is_deleted() else jax.device_put(weight, sharding)


def _typed_like(new: Any, old: Array) -> Array:
    return new if jax.typeof(new) == jax.typeof(old) else jnp.asarray(new, old.dtype)


def _learning_rate(optimizer_state: Any) -> dict[str, Array]:
    """An optimiser shows its rate only if it was made by `optax.inject_hyperparams`."""
    found = optax.tree.get_all_with_path(optimizer_state, "learning_rate")
    rates = [rate for _, rate in found if isinstance(rate, jax.Array) and not rate.ndim]
    return {"learning_rate": rates[0]} if rates else {}
