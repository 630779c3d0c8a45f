"""The output projection and its loss in one op, so that the logits are never held whole."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from brojax._target import target
from brojax.ops._checks import Checks
from brojax.ops._implementation import Backend, Choice, Implementation, choose
from brojax.ops._losses import IGNORED, check_class_ids
from brojax.ops._vjp import define_op, recomputed, widen
from brojax.pallas import products as kernels
from brojax.sharding import per_shard, vary_like


def linear_cross_entropy(
    x: Float[Array, "*batch C"],
    w: Float[Array, "C V"],
    targets: Int[Array, "*batch"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, ""]:
    """The float32 sum of `-log softmax(x @ w)[target]` over the targets other than -100.

    It works on a slice of rows at a time. A traced target outside `[0, V)` gives NaN.
    """
    return projected_cross_entropy(x, w, targets, "cv", implementation)


def projected_cross_entropy(
    x: Array, w: Array, targets: Array, w_axes: str, implementation: Implementation | None = None
) -> Float[Array, ""]:
    """`linear_cross_entropy` for a w laid out as `"cv"` or, like an embedding, as `"vc"`."""
    check = Checks("linear_cross_entropy")
    check.floats("x", x, "...batch C")
    check.floats("w", w, " ".join(w_axes.upper()))
    size = check.sizes["V"]
    check.require(size > 0, "w", "has no columns", "at least one")
    check_class_ids(check, targets, size)
    choice = choose("linear_cross_entropy", "matmul", _BACKENDS, implementation, x, w)
    return _op(x, w, targets, w_axes=w_axes, choice=choice)


def _forward(x: Array, w: Array, targets: Array, **options: Any) -> tuple[Array, tuple[Array, ...]]:
    """The loss is a scalar, so its gradients are known but for a factor.

    Taking them while a slice's logits are at hand saves computing the logits a second time.
    Where no gradient is asked for, the compiler drops that work.
    """
    local = functools.partial(_loss_and_gradients, **options)
    rows = "b" if targets.ndim else ""
    losses, dx, dw = per_shard(
        local, x, w.astype(x.dtype), targets, axes=(rows, "", rows), result_axes=("b", rows, "b")
    )
    return losses.sum(), (dx, dw.sum(0))


def _loss_and_gradients(
    x: Array, w: Array, targets: Array, *, w_axes: str, choice: Choice
) -> tuple[Float[Array, " 1"], Array, Float[Array, "1 _ _"]]:
    """Of one device's rows. The loss and dw are its terms of a sum over the devices."""
    size, features = w.shape[w_axes.index("v")], x.shape[-1]
    most_rows = 256 if target().is_cpu else 2048
    slices = max(-(-targets.size // most_rows), 1)
    rows = -(-targets.size // slices)
    padding = slices * rows - targets.size
    x_slices = jnp.pad(x.reshape(targets.size, features), ((0, padding), (0, 0)))
    x_slices = x_slices.reshape(slices, rows, features)
    target_slices = jnp.pad(
        targets.ravel().astype(jnp.int32), (0, padding), constant_values=IGNORED
    )
    target_slices = target_slices.reshape(slices, rows)

    def one_slice(dw: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
        x, targets = inputs
        counted = targets != IGNORED
        x = jnp.where(counted[:, None], x, 0)
        losses, dlogits = choice.forward(x, w, targets, widen(counted), w_axes=w_axes)
        losses = jnp.where((targets >= 0) & (targets < size), losses, jnp.nan)
        dx = _product(f"tv,{w_axes}->tc", dlogits, w)
        dw += _product(f"tv,tc->{w_axes}", dlogits, x)
        return dw, (jnp.where(counted, losses, 0).sum(), dx)

    dw = vary_like(jnp.zeros(w.shape, jnp.float32), x)
    dw, (losses, dx) = lax.scan(recomputed(one_slice), dw, (x_slices, target_slices))
    dx = dx.reshape(rows * slices, features)[: targets.size]
    return losses.sum(keepdims=True), dx.reshape(x.shape), dw[None]


def _backward(saved: tuple[Array, Array], g: Array, **_: Any) -> tuple[Array, Array, None]:
    dx, dw = saved
    return g * dx, g * dw, None


def _from_logits(
    x: Array, w: Array, targets: Array, weights: Float[Array, " T"], *, w_axes: str
) -> tuple[Float[Array, " T"], Float[Array, "T V"]]:
    """Each row's loss, and the gradient of their weighted sum by the logits, in the dtype of x."""
    logits = _product(f"tc,{w_axes}->tv", x, w)
    log_total = jax.nn.logsumexp(logits, axis=1)
    picked = jnp.take_along_axis(logits, targets[:, None], 1, mode="clip")[:, 0]
    is_target = targets[:, None] == jnp.arange(logits.shape[1])[None]
    dlogits = weights[:, None] * (jnp.exp(logits - log_total[:, None]) - widen(is_target))
    return log_total - picked, dlogits.astype(x.dtype)


def _from_exponentials(
    x: Array, w: Array, targets: Array, weights: Float[Array, " T"], *, w_axes: str
) -> tuple[Float[Array, " T"], Float[Array, "T V"]]:
    """As `_from_logits`, on a kernel. One pass then scales its parts to probabilities."""
    words = w_axes.index("v")
    parts, tops, sums = kernels.exponentiated_logits(x, w, transposed=words == 0)
    log_total = jax.nn.logsumexp(tops + jnp.log(sums), axis=1)
    picked = jnp.take(w, targets, words, mode="clip").swapaxes(0, words)
    losses = log_total - (widen(x) * widen(picked)).sum(1)
    probability = parts * jnp.exp(tops - log_total[:, None])[..., None]
    probability = lax.collapse(probability, 1)[:, : w.shape[words]]
    # A target's probability may be so near 1 that its rounding would be all that is left.
    is_target = targets[:, None] == jnp.arange(w.shape[words])[None]
    dlogits = weights[:, None] * jnp.where(is_target, jnp.expm1(-losses)[:, None], probability)
    return losses, dlogits.astype(x.dtype)


_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_BACKENDS = (Backend(_from_exponentials, None, kernels.obstacle), Backend(_from_logits))
_op = define_op(_forward, _backward)
