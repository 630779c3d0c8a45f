"""One call's operands, padded and laid out as the kernels read them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax._attention_spec import Scoring, Visibility
from brojax._target import Card
from brojax.pallas._cards import instructions, kernel_card
from brojax.pallas._launch import Cost
from brojax.pallas._layouts import Ref, Source, tiled
from brojax.pallas._padding import pad
from brojax.pallas._tile_table import Tile
from brojax.pallas._tiles import slots_that_fit
from brojax.pallas.attention import _limits

Streams = tuple[Sequence[str], Sequence[str]]  # The operands in each of a kernel's two rings.

# A copy stops at the end of an array, but TMA takes rows in eights.
_COPIED = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Holds arrays outside a kernel, and refs to them inside it."""

    card: Card = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(metadata={"static": True})
    softcap: float | None = dataclasses.field(metadata={"static": True})
    span: int = dataclasses.field(metadata={"static": True})  # About how many keys a query sees.
    q: Ref  # [B, T, H, D]
    k: Ref  # [B, S, Hkv, D]
    v: Ref
    first: Ref  # [B, T]
    last: Ref
    key_positions: Ref = None  # [B, S]: j for key j, or -1 if it is masked.
    segment_ids: Ref = None  # [B, T]
    bias: Ref = None  # [#B, #H, #T, #S]
    mask: Ref = None  # [#B, #H, #T, #S], in int8.
    slopes: Ref = None  # [#B, H, #T, 1]
    positions: Ref = None  # [B, T], beside slopes.
    # The row and column biases of all scores are `grid_bias @ grid_cells.T`.
    grid_bias: Ref = None  # [B, H, T, W]: the two side by side.
    grid_cells: Ref = None  # [S, W]: ones at each key's row and column.
    # For the backward.
    g: Ref = None  # [B, T, H, D]
    lse: Ref = None  # [B, H, T]
    delta: Ref = None  # [B, H, T]: Σ g·out, which equals Σ P·dP, less the gradient of lse.

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def is_biased(self) -> bool:
        return self.bias is not None or self.slopes is not None

    @property
    def query_workers(self) -> int:
        batch, length, heads, _ = self.q.shape
        return _limits.workers(length, batch * heads, self.card)

    def tiling(
        self, kernel: str, workers: int, owned: Sequence[str], streamed: Streams
    ) -> tuple[Tile, int]:
        """The tile, and how many of so many workers have room for theirs."""
        width = 0 if self.grid_bias is None else self.grid_bias.shape[-1]
        is_plain = not self.is_biased and self.softcap is None and self.mask is None
        batch, length, heads, size = self.q.shape
        tile = _limits.tile(kernel, size, self.span, is_plain=is_plain, grid_width=width)
        if instructions().overlaps:  # All fit, if need be with fewer slots in the second ring.
            return tile, workers
        blocks = batch * heads * pl.cdiv(length, workers * tile.rows)
        if blocks < self.card.multiprocessors or self.span <= _limits.SHORT_ROW:
            tile = tile.reduced()

        def fits(tile: Tile, workers: int) -> bool:
            slot = self.buffers(1, tile.size, *streamed[0], *streamed[1])
            ours = self.buffers(workers, tile.rows, *owned)
            return slots_that_fit(slot, ours, self.card.shared_memory) >= tile.slots

        return next(each for each in _limits.smaller_tiles(tile, workers) if fits(*each))

    def transposed(self) -> "Problem":
        """For blocks whose rows are keys."""
        by_pair = {"bias": self.bias, "mask": self.mask, "slopes": self.slopes}
        return dataclasses.replace(self, **jax.tree.map(jnp.matrix_transpose, by_pair))

    def cost(self, products: int) -> Cost:
        """Of a kernel that does so many products the size of `q kᵀ`, on the visible scores."""
        return Cost(products * 2 * self.q.size * self.span)

    def buffers(self, slots: int, rows: int, *names: str) -> dict[str, Ref]:
        """Shared memory for `rows` queries or keys of each named operand that is present."""

        def buffer(x: jax.Array) -> Ref:
            if x.dtype == jnp.float32:  # lse and delta.
                return plgpu.SMEM((slots, rows), x.dtype)
            return tiled(slots, rows, x.shape[-1], dtype=x.dtype)

        return {name: buffer(x) for name in names if (x := getattr(self, name)) is not None}

    def source(self, batch: jax.Array, head: jax.Array, span: pl.Slice) -> Source:
        """Inside a kernel, the part of each operand that one query head reads for this span."""
        return functools.partial(self._part, batch, head, span)

    def _part(self, batch: jax.Array, head: jax.Array, span: pl.Slice, name: str) -> Ref:
        ref = getattr(self, name)
        if name == "grid_cells":
            return ref.at[span]
        if name in ("k", "v"):
            return ref.at[batch, span, jax.lax.div(head, jnp.int32(self.group))]
        return ref.at[batch, span, head] if name in ("q", "g") else ref.at[batch, head, span]


def prepare(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visibility: Visibility,
    scoring: Scoring,
    span: int | None = None,
) -> Problem:
    """Lay out the forward's operands. At the usual sizes q, k and v are not copied."""
    keys = k.shape[1]
    block = _limits.longest_block()  # Whatever threads read for themselves is padded to this.
    size = _limits.padded_head_size(q, v)
    q, k, v = (pad(x, {1: _COPIED, 3: size}) for x in (q, k, v))

    def per_query(x: jax.Array) -> jax.Array:
        # Padding repeats the last query, so that it makes no block need a mask.
        return pad(x.astype(jnp.int32), {1: block}, mode="edge")

    def per_pair(x: jax.Array, **options: Any) -> jax.Array:
        return pad(x, {axis: block for axis in (2, 3) if x.shape[axis] > 1}, **options)

    first, last = jnp.maximum(visibility.first, 0), jnp.minimum(visibility.last, keys - 1)
    extras: dict[str, Any] = {}
    if visibility.key_mask is not None:
        positions = jnp.where(visibility.key_mask, jnp.arange(keys, dtype=jnp.int32), -1)
        extras["key_positions"] = pad(positions, {1: block}, constant_values=-1)
    if visibility.segment_ids is not None:
        extras["segment_ids"] = per_query(visibility.segment_ids)
    if (bias := scoring.bias) is not None:
        extras["bias"] = per_pair(bias if bias.dtype == q.dtype else bias.astype(jnp.float32))
    if visibility.mask is not None:
        extras["mask"] = per_pair(visibility.mask.astype(jnp.int8), mode="edge")
    if scoring.slopes is not None and visibility.positions is not None:
        extras |= {"slopes": per_pair(scoring.slopes), "positions": per_query(visibility.positions)}
    if scoring.row_bias is not None and scoring.column_bias is not None:
        rows, columns = scoring.row_bias.shape[-1], scoring.column_bias.shape[-1]
        width = _limits.padded_grid_width(scoring)
        both = jnp.concatenate([scoring.row_bias, scoring.column_bias], -1, dtype=q.dtype)
        extras["grid_bias"] = pad(both, {2: _COPIED, 3: width})
        key, cell = jnp.arange(k.shape[1])[:, None], jnp.arange(width)[None]
        cells = (cell == key // columns) | (cell == rows + key % columns)
        extras["grid_cells"] = cells.astype(q.dtype)
    bounds = (per_query(first), per_query(last))
    settings = kernel_card(), scoring.scale, scoring.softcap, min(span or keys, keys)
    return Problem(*settings, q, k, v, *bounds, **extras)


def with_cotangents(
    problem: Problem, out: jax.Array, lse: jax.Array, g: jax.Array, dlse: jax.Array | None
) -> Problem:
    """Add the backward's operands."""
    block = _limits.longest_block()
    delta = (g.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1).mT
    return dataclasses.replace(
        problem,
        g=pad(g.astype(problem.q.dtype), {1: _COPIED, 3: problem.q.shape[-1]}),
        # Padding has weights of zero.
        lse=pad(jnp.where(lse == -jnp.inf, 0, lse), {2: block}, constant_values=jnp.inf),
        delta=pad(delta if dlse is None else delta - dlse, {2: block}),
    )
