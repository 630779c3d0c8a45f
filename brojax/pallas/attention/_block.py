"""One block of scores in registers: the algebra that all the kernels share."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from brojax.pallas import _tiles
from brojax.pallas._layouts import PER_COLUMN, PER_ROW, Ref, unhoisted
from brojax.pallas._tiles import Pending
from brojax.pallas.attention._problem import Problem


def score_unit(problem: Problem) -> float:
    """What `Block.scores` leaves for `exp_difference` to multiply by, where it comes free."""
    plain = problem.softcap is None and not problem.is_biased and problem.grid_bias is None
    return problem.scale if plain and problem.scale > 0 else 1.0


def exp_difference(problem: Problem, scores: jax.Array, shift: jax.Array) -> jax.Array:
    """`exp(unit·(scores − shift))`."""
    factor = score_unit(problem) * math.log2(math.e)
    if problem.is_biased:  # The bias may be huge, and only the difference is then exact.
        return jnp.exp2((scores - shift) * factor)
    return jnp.exp2(scores * factor - shift * factor)  # One fused multiply-add for each score.


@dataclasses.dataclass(frozen=True)
class Block:
    """Its rows are queries and its columns keys, or the reverse if `transposed`.

    Methods take `tiles`, the block's operands in shared memory, by their names in `Problem`.
    """

    problem: Problem
    batch: jax.Array
    head: jax.Array
    queries: pl.Slice
    keys: pl.Slice
    needs_mask: jax.Array
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self._oriented(self.queries, self.keys)
        return int(rows.size), int(columns.size)

    def start_scores(self, tiles: dict[str, Ref]) -> Pending:
        """The one product that it leaves in flight, which `scores` takes once it is finished."""
        product = self._start(tiles["q"], tiles["k"])
        if self.problem.grid_bias is None:
            return product
        scaled = _tiles.finish(product) * self.problem.scale
        return self._start(tiles["grid_bias"], tiles["grid_cells"], add_to=scaled)

    def scores(self, product: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The scores over `score_unit`, -inf where hidden, and a softcap's slope."""
        problem, scores, slope = self.problem, product, None
        if problem.softcap is not None:
            capped = jnp.tanh(scores * (problem.scale / problem.softcap))
            scores, slope = capped * problem.softcap, 1 - capped * capped
        elif problem.grid_bias is None and score_unit(problem) != problem.scale:
            scores *= problem.scale
        if problem.bias is not None:
            scores += self._per_pair(problem.bias)
        if problem.slopes is not None:
            scores -= self._per_pair(problem.slopes) * self.distances()

        def hidden() -> jax.Array:
            return jnp.where(self._visible(), scores, -jnp.inf)

        return lax.cond(self.needs_mask, hidden, lambda: scores), slope

    def weights(self, tiles: dict[str, Ref], scores: jax.Array) -> jax.Array:
        """P, from the scores and the forward's log-sum-exp."""
        lse = self.per_query(tiles["lse"]) * (1 / score_unit(self.problem))
        return exp_difference(self.problem, scores, lse)

    def start_weight_gradients(self, tiles: dict[str, Ref]) -> Pending:
        """`dP = g vᵀ`."""
        return self._start(tiles["g"], tiles["v"])

    def score_gradients(
        self, tiles: dict[str, Ref], weights: jax.Array, dweights: Pending, slope: jax.Array | None
    ) -> jax.Array:
        """`dS = P·(dP − Σ P·dP)`, and 0 where a key is hidden, since dP may overflow there."""

        def finished(*, masked: bool) -> jax.Array:
            ds = weights * (_tiles.finish(dweights) - self.per_query(tiles["delta"]))
            ds = ds if slope is None else ds * slope
            return jnp.where(weights == 0, 0.0, ds) if masked else ds

        # With the wait inside the branches, ptxas cannot move it before the exponentials.
        return lax.cond(
            self.needs_mask, lambda: finished(masked=True), lambda: finished(masked=False)
        )

    def distances(self) -> jax.Array:
        """Between each query and each key. They are exact up to 2²⁴ tokens."""
        positions = self.problem.positions.at[unhoisted(self.batch), self.queries]
        ours = self._spread(positions, along_rows=not self.transposed, dtype=jnp.float32)
        keys = _tiles.iota(self.shape, int(not self.transposed)).astype(jnp.float32)
        return abs(ours - jnp.float32(self.keys.start) - keys)

    def per_query(self, ref: Ref) -> jax.Array:
        return self._spread(ref, along_rows=not self.transposed)

    def per_key(self, ref: Ref) -> jax.Array:
        return self._spread(ref, along_rows=self.transposed)

    def _visible(self) -> jax.Array:
        problem, batch = self.problem, unhoisted(self.batch)
        queries, keys = (batch, self.queries), (batch, self.keys)
        if problem.key_positions is None:
            position = _tiles.iota(self.shape, int(not self.transposed)) + self.keys.start
        else:
            position = self.per_key(problem.key_positions.at[keys])
        visible = self.per_query(problem.first.at[queries]) <= position
        visible &= position <= self.per_query(problem.last.at[queries])
        if (ids := problem.segment_ids) is not None:
            visible &= self.per_query(ids.at[queries]) == self.per_key(ids.at[keys])
        if problem.mask is not None:
            visible &= self._per_pair(problem.mask, jnp.int32) != 0
        return visible

    def _per_pair(self, ref: Ref, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Read straight from global memory, where a transposed block needs it transposed too."""
        wanted = (self.batch, self.head, *self._oriented(self.queries, self.keys))
        index = tuple(at if size > 1 else 0 for at, size in zip(wanted, ref.shape, strict=True))
        rows, columns = (size > 1 for size in ref.shape[2:])
        if rows and columns:
            return _tiles.load(ref.at[index], dtype=dtype)
        if rows or columns:
            return self._spread(ref.at[index], along_rows=rows, dtype=dtype)
        return ref[index].astype(dtype)

    def _spread(self, ref: Ref, *, along_rows: bool, dtype: DTypeLike | None = None) -> jax.Array:
        vector = _tiles.load(ref, PER_ROW if along_rows else PER_COLUMN, dtype)
        return (_tiles.per_row if along_rows else _tiles.per_column)(vector, self.shape)

    def _start(self, of_queries: Ref, of_keys: Ref, **options: Ref) -> Pending:
        rows, columns = self._oriented(of_queries, of_keys)
        return _tiles.start(rows, columns, transpose_b=True, only_copied=True, **options)

    def _oriented(self, of_queries: Ref, of_keys: Ref) -> tuple[Ref, Ref]:
        return (of_keys, of_queries) if self.transposed else (of_queries, of_keys)
