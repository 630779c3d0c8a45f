"""The sizes that the kernels work in, and the calls that they cannot serve."""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from brojax._attention_spec import Scoring, Visibility
from brojax._target import Card
from brojax.pallas._cards import instructions
from brojax.pallas._tile_table import Tile, tile_of

ROWS = 64  # Of a product, and so the fewest that a worker owns.
MOST_WORKERS = 2  # Warpgroups that compute in one block.
SHORT_ROW = 512  # Up to so many keys, a job is too short to hide the wait for its first tiles.
_HEAD_SIZES = (64, 96, 128, 256)


def longest_block() -> int:
    """The most queries or keys that a block may own."""
    return MOST_WORKERS * max(tile_of("attention_forward", size).rows for size in _HEAD_SIZES)


def tile(kernel: str, head_size: int, span: int, *, is_plain: bool, grid_width: int) -> Tile:
    """The table's, unless a bias, a mask, a softcap or a persistent grid needs some registers."""
    listed, is_forward = tile_of(kernel, head_size), kernel == "attention_forward"
    room_for_a_grid = 128 if is_forward and head_size < 128 else 0
    is_crowded = is_forward and span <= SHORT_ROW and head_size > 64
    fits = is_plain and grid_width <= room_for_a_grid and not is_crowded
    if kernel == "attention_dq" and head_size + grid_width > 160 and not instructions().overlaps:
        return listed._replace(size=32)  # An `mma` needs registers for its operands too.
    return listed if fits else listed.reduced()


def smaller_tiles(tile: Tile, workers: int) -> Iterator[tuple[Tile, int]]:
    """This tile and number of workers, and then ever less for a card that cannot hold them."""
    listed = tile.rows, tile.size
    choices = itertools.product((workers, 1), (listed, (ROWS, tile.reduced().size), (ROWS, 32)))
    for fewer, (rows, size) in (*choices, (1, (ROWS, 16))):
        for slots in range(tile.slots, 1, -1):
            yield Tile(size, slots, rows), fewer


def workers(length: int, heads: int, card: Card) -> int:
    """How many share a block, for `length` rows of each of `heads` heads in the whole batch.

    Two hide each other's softmax and share their loads, but one does better with a multiprocessor
    to itself, if there are that many.
    """
    return 1 if heads * math.ceil(length / ROWS) <= card.multiprocessors else MOST_WORKERS


def parts_of_a_group(group: int, length: int, key_heads: int, card: Card) -> int:
    """One block sums dk and dv over a whole group of heads, unless that leaves the card idle."""
    blocks = key_heads * math.ceil(length / (MOST_WORKERS * ROWS))
    divisors = (n for n in range(1, group) if group % n == 0)
    return next((n for n in divisors if n * blocks >= 2 * card.multiprocessors), group)


def cache_splits(steps: int, key_heads: int, card: Card) -> int:
    """How many blocks share each key head's cache in decoding, so that all run at once."""
    return max(1, min(card.multiprocessors // key_heads, steps))


def padded_head_size(q: jax.Array, v: jax.Array) -> int:
    """One for keys and values, so that a result can leave through an operand's buffer."""
    return min(padded for padded in _HEAD_SIZES if padded >= max(q.shape[-1], v.shape[-1]))


def padded_grid_width(scoring: Scoring) -> int:
    """The width of the row and column biases side by side, or 0 without them."""
    tables = (scoring.row_bias, scoring.column_bias)
    width = sum(table.shape[-1] for table in tables if table is not None)
    return width + -width % 32


def obstacle(
    q: jax.Array, k: jax.Array, v: jax.Array, visibility: Visibility, scoring: Scoring
) -> str | None:
    """Why `forward` and `backward` cannot serve this call, or None if they can."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, and q is {q.dtype}"
    for name, x in {"q": q, "k": k, "v": v}.items():
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return f"takes no symbolic size, and {name} is {x.shape}"
        if 0 in x.shape:
            return f"takes no empty operand, and {name} is {x.shape}"
        if x.shape[-1] > max(_HEAD_SIZES):
            return f"takes head sizes up to {max(_HEAD_SIZES)}, and {name}'s is {x.shape[-1]}"
    if visibility.dropout is not None:
        return "takes no dropout"
    if scoring.row_bias is None or scoring.column_bias is None:
        return None
    if scoring.softcap is not None or scoring.bias is not None:
        return "takes no softcap or dense bias together with row and column biases"
    room = 256 - padded_head_size(q, v)  # Both gradients are summed in registers.
    if padded_grid_width(scoring) > room:
        return (
            f"takes grids of up to {room} rows plus columns at head size {q.shape[-1]}, "
            f"and this one is {scoring.row_bias.shape[-1]} x {scoring.column_bias.shape[-1]}"
        )
    return None


def decode_obstacle(
    q: jax.Array, k: jax.Array, v: jax.Array, visibility: Visibility, scoring: Scoring
) -> str | None:
    """Why `decode` cannot serve this call, or None if it can."""
    if reason := obstacle(q, k, v, visibility, scoring):
        return reason
    if jax.tree.leaves((scoring.bias, scoring.row_bias, visibility.segment_ids, visibility.mask)):
        return "for decoding takes no bias, segment ids or mask"
    rows = q.shape[1] * q.shape[2] // k.shape[2]
    if rows > ROWS:
        return f"for decoding takes up to {ROWS} queries for each key head, and this is {rows}"
    return None
