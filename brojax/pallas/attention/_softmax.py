"""The forward's loop over the keys. Weights are relative to a top score, which rises as it goes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas import _tiles
from brojax.pallas._cards import instructions
from brojax.pallas._layouts import PER_ROW, Ref
from brojax.pallas._tiles import Pending, Ring
from brojax.pallas.attention._block import Block, exp_difference, score_unit
from brojax.pallas.attention._problem import Problem
from brojax.pallas.mma._warp import any_in_warp

_HEAVIEST = 256  # How far above 1 a weight may lie, before the top has to rise. Float16 holds it.

Sums = tuple[Pending, jax.Array, jax.Array]  # The weighted values, the top and the weights' total.


class _Step(NamedTuple):
    weights: jax.Array
    shrink: jax.Array  # Of the earlier sums, as the top has risen.
    top: jax.Array
    total: jax.Array


class Turns(NamedTuple):
    """Two workers take turns to start their wgmmas, so that each one's softmax hides behind the
    other's products. It guards no data.
    """

    barriers: Ref | None
    worker: jax.Array

    def __enter__(self) -> None:
        pl.when(self.worker == 1)(self.hand_over)

    def take(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.worker])

    def hand_over(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(self.barriers.at[1 - self.worker])

    def __exit__(self, *_: object) -> None:
        pl.when(self.worker == 0)(self.take)


class Softmax(NamedTuple):
    """One worker's share of a job."""

    problem: Problem
    block_at: Callable[[jax.Array], Block]
    owned: Callable[[], dict[str, Ref]]
    turns: Turns
    key_ring: Ring
    value_ring: Ring

    def weighted_mean(self, steps: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The output, and two terms whose sum is the log-sum-exp."""
        shape = self.owned()["q"].shape
        vectors = (_tiles.full(shape[:1], x, layout=PER_ROW) for x in (-jnp.inf, 0.0))
        sums = _tiles.no_sums(shape), *vectors
        if instructions().overlaps:
            sums = lax.cond(steps > 0, lambda x: self._overlapped(steps, x), lambda x: x, sums)
        else:
            sums = lax.fori_loop(jnp.int32(0), steps, self._whole_step, sums)
        out, top, total = sums
        total = jnp.where(total == 0, 1.0, total)
        terms = top * score_unit(self.problem), jnp.log(total)
        return _tiles.finish(out) * _tiles.per_row(1 / total, shape), *terms

    def _overlapped(self, steps: jax.Array, sums: Sums) -> Sums:
        """One step's `P v` is in flight during the next's softmax."""

        def softmax(step: jax.Array, product: jax.Array, *before: jax.Array) -> _Step:
            scores, (top, total) = self._scores(step, product), before
            new_top = jnp.maximum(top, scores.max(axis=1))
            shrink, weights = self._shrink(top, new_top), self._weights(scores, new_top)
            return _Step(weights, shrink, new_top, total * shrink + weights.sum(axis=1))

        def prepare_output(step: jax.Array, out: Pending, soft: _Step) -> Callable[[], Pending]:
            earlier = _tiles.finish(out)
            self.value_ring.release_before(step)
            earlier *= _tiles.per_row(soft.shrink, earlier.shape)
            weights = lax.optimization_barrier(soft.weights.astype(self.problem.v.dtype))
            v = self.value_ring.wait(step)["v"]
            return functools.partial(_tiles.start, weights, v, add_to=earlier, only_copied=True)

        # The loop's edge lies between the softmax and the wait. Or ptxas would move the wait first.
        def visit(step: jax.Array, carry: tuple[Pending, _Step]) -> tuple[Pending, _Step]:
            start_output, (_, soft) = prepare_output(step - 1, *carry), carry
            product, out = self._start_scores(step), start_output()
            self.turns.hand_over()
            return out, softmax(step, _tiles.finish(product, leaving=1), soft.top, soft.total)

        product = self._start_scores(first := jnp.int32(0))
        self.turns.hand_over()
        soft = softmax(first, _tiles.finish(product), *sums[1:])
        pending, soft = lax.fori_loop(first + 1, steps, visit, (sums[0], soft))
        out = _tiles.finish(prepare_output(steps - 1, pending, soft)())
        self.value_ring.release(steps - 1)
        return _tiles.carried(out), soft.top, soft.total

    def _whole_step(self, step: jax.Array, sums: Sums) -> Sums:
        """Nothing hides the shrinking of the sums here, so the top rises only when it has to."""
        out, top, total = sums
        scores = self._scores(step, _tiles.finish(self._start_scores(step)))

        def risen() -> Sums:
            new_top = jnp.maximum(top, scores.max(axis=1))
            shrink = self._shrink(top, new_top)
            earlier = _tiles.finish(out)
            earlier *= _tiles.per_row(shrink, earlier.shape)
            return _tiles.carried(earlier), new_top, total * shrink

        highest = top + math.log(_HEAVIEST) / score_unit(self.problem)
        too_heavy = scores > _tiles.per_row(highest, scores.shape)
        out, top, total = lax.cond(any_in_warp(too_heavy), risen, lambda: sums)
        weights, v = self._weights(scores, top), self.value_ring.wait(step)["v"]
        out = _tiles.start(weights.astype(v.dtype), v, add_to=_tiles.finish(out))
        return out, top, total + weights.sum(axis=1)

    def _start_scores(self, step: jax.Array) -> Pending:
        tiles = self.owned() | self.key_ring.wait(step)
        self.turns.take()
        return self.block_at(step).start_scores(tiles)

    def _scores(self, step: jax.Array, product: jax.Array) -> jax.Array:
        self.key_ring.release(step)
        return self.block_at(step).scores(product)[0]

    def _weights(self, scores: jax.Array, top: jax.Array) -> jax.Array:
        return exp_difference(self.problem, scores, _tiles.per_row(_finite(top), scores.shape))

    def _shrink(self, top: jax.Array, new_top: jax.Array) -> jax.Array:
        """Subtracted first, so that it is exactly 1 while the top stays and no error builds up."""
        return jnp.exp2((top - _finite(new_top)) * (score_unit(self.problem) * math.log2(math.e)))


def _finite(top: jax.Array) -> jax.Array:
    return jnp.where(top == -jnp.inf, 0.0, top)
