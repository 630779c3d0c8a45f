"""Losses. Each is float32, whatever the dtype of its operands."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from brojax.ops._activations import exp_and_total, kept, shift_to_peak
from brojax.ops._checks import Checks, as_mask
from brojax.ops._vjp import define_op, straight_through, sum_to_shape, widen

IGNORED = -100


def softmax_cross_entropy(
    logits: Float[Array, "*batch V"],
    targets: Float[Array, "*batch V"] | Int[Array, "*batch"],
    *,
    mask: Shaped[Array, "..."] | None = None,
    head_offsets: Sequence[int] | None = None,
    min_prob: float = 1e-12,
) -> Float[Array, "*batch"]:
    """`−Σ t·log max(p, min_prob)` over the kept entries, where `p = softmax(logits, mask=mask)`.

    The backward saves p and the targets.

    Args:
        targets: weights shaped like the logits, or class ids. A row whose id is -100 is skipped:
            its loss is 0. Any other id out of range gives NaN if it is traced.
        head_offsets: cuts the last axis into slices `[o[i], o[i + 1])`, each with its own softmax.
            Their losses are summed. It needs float targets.
        min_prob: caps the reported loss, and never stops the gradient of the logits.
    """
    check = Checks("softmax_cross_entropy")
    check.floats("logits", logits, "...batch V")
    check.broadcasts("mask", mask, logits.shape)
    check.at_least("min_prob", min_prob, 0)
    classes, floor = logits.shape[-1], math.log(min_prob) if min_prob else -math.inf
    mask = as_mask(mask)
    if jnp.issubdtype(jnp.asarray(targets).dtype, jnp.integer):
        check_class_ids(check, targets, classes)
        check.require(head_offsets is None, "head_offsets", "is given with ids", "float targets")
        return _class_loss(logits, jnp.asarray(targets, jnp.int32), mask, floor=floor)
    check.floats("targets", targets, "...batch V")
    if head_offsets is None:
        return _weighted_loss(logits, targets, mask, floor=floor)
    in_order = len(head_offsets) >= 2 and np.diff([0, *head_offsets, classes]).min() >= 0
    needs = f"two or more, in order, from 0 to {classes}"
    check.require(in_order, "head_offsets", f"is {head_offsets}", needs)
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*mask.shape[:-1], classes))

    def head_loss(start: int, stop: int) -> Array:
        head = jax.tree.map(lambda x: x[..., start:stop], (logits, targets, mask))
        return _weighted_loss(*head, floor=floor)

    first, *rest = itertools.starmap(head_loss, itertools.pairwise(head_offsets))
    return sum(rest, first)


def check_class_ids(check: Checks, targets: Array, classes: int) -> None:
    check.integers("targets", targets, "...batch")
    needs = f"to be {IGNORED} or in [0, {classes})"
    check.values("targets", targets, lambda t: (t == IGNORED) | ((t >= 0) & (t < classes)), needs)


def _floored(log_p: Array, floor: float) -> Array:
    return straight_through(log_p, jnp.maximum(log_p, floor))


def _weighted_forward(
    logits: Array, targets: Array, mask: Array | None, *, floor: float
) -> tuple[Array, tuple]:
    shifted = shift_to_peak(logits, mask)
    # Saved as its logarithm: p itself underflows where the targets' gradient is still finite.
    log_p = shifted - jnp.log(exp_and_total(shifted)[1])
    t, capped = kept(targets, mask), _floored(log_p, floor)
    # 0·log 0 is 0. Any other target of 0 still has a slope.
    return -(t * kept(capped, (t != 0) | jnp.isfinite(capped))).sum(-1), (log_p, targets, mask)


def _weighted_backward(saved: tuple, g: Array, *, floor: float) -> tuple[Array, Array, None]:
    log_p, targets, mask = saved
    t, g = kept(targets, mask), g[..., None]
    dlogits = g * (jnp.exp(log_p) * t.sum(-1, keepdims=True) - t)
    return dlogits, -g * kept(_floored(log_p, floor), mask), None


_weighted_loss = define_op(_weighted_forward, _weighted_backward)


def _pick(x: Array, ids: Array, fill: float) -> Array:
    ids = jnp.where(ids < 0, x.shape[-1], ids)
    return jnp.take_along_axis(x, ids[..., None], -1, mode="fill", fill_value=fill)[..., 0]


def _class_forward(
    logits: Array, ids: Array, mask: Array | None, *, floor: float
) -> tuple[Array, tuple]:
    if mask is not None:
        ids = jnp.where(_pick(jnp.broadcast_to(mask, logits.shape), ids, True), ids, IGNORED)
    counts = ids != IGNORED
    shifted = shift_to_peak(kept(logits, counts[..., None]), mask)
    weights, total = exp_and_total(shifted)
    loss = -_floored(_pick(shifted, ids, np.nan) - jnp.log(total[..., 0]), floor)
    return kept(loss, counts), (weights / total, ids)


def _class_backward(saved: tuple, g: Array, *, floor: float) -> tuple[Array, None, None]:
    p, ids = saved
    return kept(g, ids != IGNORED)[..., None] * (p - jax.nn.one_hot(ids, p.shape[-1])), None, None


_class_loss = define_op(_class_forward, _class_backward)


def sigmoid_cross_entropy(
    logits: Float[Array, "*batch V"],
    targets: Shaped[Array, "*batch V"],
    *,
    mask: Shaped[Array, "..."] | None = None,
    pos_weight: float | Array = 1.0,
) -> Float[Array, "*batch"]:
    """`Σ pos_weight·t·softplus(−z) + (1 − t)·softplus(z)` over the kept entries of the last axis.

    The backward saves the logits z and the targets t.
    """
    check = Checks("sigmoid_cross_entropy")
    check.floats("logits", logits, "...batch V")
    check.shape("targets", targets, "...batch V")
    check.broadcasts("mask", mask, logits.shape)
    check.broadcasts("pos_weight", pos_weight, logits.shape)
    if not jnp.issubdtype(jnp.asarray(targets).dtype, jnp.floating):
        targets = widen(targets)
    return _sigmoid_loss(logits, targets, widen(pos_weight), as_mask(mask))


def _softplus_both_ways(z: Array) -> tuple[Array, Array]:
    """`softplus(−z)` and `softplus(z)`, from one exponential that cannot overflow."""
    # Not `abs` and `maximum`, whose slopes at 0 do not add up to that of softplus.
    above, below = jnp.where(z > 0, z, 0), jnp.where(z > 0, 0, z)
    shared = jnp.log1p(jnp.exp(below - above))
    return shared - below, shared + above


def _sigmoid_forward(z: Array, t: Array, w: Array, mask: Array | None) -> tuple[Array, tuple]:
    saved = z, t, w, mask
    z, t = kept(z, mask), kept(t, mask)  # Or a masked NaN would reach the derivatives.
    if_true, if_false = _softplus_both_ways(z)
    return kept(w * t * if_true + (1 - t) * if_false, mask).sum(-1), saved


def _sigmoid_backward(saved: tuple, g: Array) -> tuple[Array, Array, Array, None]:
    z, t, w, mask = saved
    z, t, g = kept(z, mask), kept(t, mask), g[..., None]
    if_true, if_false = _softplus_both_ways(z)
    dz = kept(g * (lax.logistic(z) * (w * t + 1 - t) - w * t), mask)
    dt = kept(g * (w * if_true - if_false), mask)
    return dz, dt, sum_to_shape(kept(g * t * if_true, mask), w.shape), None


_sigmoid_loss = define_op(_sigmoid_forward, _sigmoid_backward)


def mse_loss(pred: Float[Array, "*shape"], target: Float[Array, "*shape"]) -> Float[Array, ""]:
    """The mean of `(pred − target)²`, or 0 for no elements. The backward saves the difference."""
    _check_pair("mse_loss", pred, target)
    return _mse(pred, target)


def l2_loss(pred: Float[Array, "*shape"], target: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`½(pred − target)²`, not reduced. The backward saves the difference."""
    _check_pair("l2_loss", pred, target)
    return _l2(pred, target)


def _check_pair(op: str, pred: Array, target: Array) -> None:
    check = Checks(op)
    check.floats("pred", pred, "...shape")
    check.floats("target", target, "...shape")


def _count(d: Array) -> Array:
    """At least 1. An int32 may not hold it, and under `jax.export` an axis may be symbolic."""
    return jnp.maximum(math.prod(map(widen, d.shape)), 1)


def _mse_forward(pred: Array, target: Array) -> tuple[Array, Array]:
    d = widen(pred) - widen(target)
    return jnp.square(d).sum() / _count(d), d


def _mse_backward(d: Array, g: Array) -> tuple[Array, Array]:
    return _l2_backward(d, 2 * g / _count(d))


def _l2_forward(pred: Array, target: Array) -> tuple[Array, Array]:
    d = widen(pred) - widen(target)
    return 0.5 * d * d, d


def _l2_backward(d: Array, g: Array) -> tuple[Array, Array]:
    return g * d, -g * d


_mse = define_op(_mse_forward, _mse_backward)
_l2 = define_op(_l2_forward, _l2_backward)
