"""The tile sizes of all kernels. `python -m benchmarks.tune` tries others on a card."""

from typing import NamedTuple

import jax

from brojax.pallas._cards import MMA, WGMMA, instructions


class Tile(NamedTuple):
    size: int  # The keys, queries or columns of one step.
    slots: int  # The steps whose loads shared memory holds at once, if they fit. At least 2.
    rows: int = 64  # Those that a worker of attention's forward owns. Other kernels need 64.

    def reduced(self) -> "Tile":
        """With the fewest rows, and at most 64 keys or queries in a step."""
        return Tile(min(self.size * self.rows // 64, 64), self.slots)


# By kernel and padded head size. Each is the largest that fits the registers: none is tuned yet.
# A kernel takes less where a card's shared memory is too small.
TILES = {
    WGMMA: {
        ("attention_forward", 64): Tile(128, 2),
        ("attention_forward", 96): Tile(128, 2),
        ("attention_forward", 128): Tile(128, 2),
        ("attention_forward", 256): Tile(64, 2),
        ("attention_dq", 64): Tile(128, 2),
        ("attention_dq", 96): Tile(128, 2),
        ("attention_dq", 128): Tile(128, 2),
        ("attention_dq", 256): Tile(64, 2),
        ("attention_dkv", 64): Tile(128, 2),
        ("attention_dkv", 96): Tile(32, 3),
        ("attention_dkv", 128): Tile(64, 2),
        ("attention_dkv", 256): Tile(64, 2),
        ("attention_decode", 64): Tile(128, 3),
        ("attention_decode", 96): Tile(128, 3),
        ("attention_decode", 128): Tile(128, 3),
        ("attention_decode", 256): Tile(64, 2),
        ("delta_rule_pass", None): Tile(64, 3),
        ("grouped_product", None): Tile(128, 8),
        ("grouped_outer", None): Tile(128, 8),
        ("loss_logits", None): Tile(128, 8),
    },
    # Each warp reads all of a step's keys into its registers. With 128 rows, it uses them twice.
    MMA: {
        ("attention_forward", 64): Tile(64, 2, rows=128),
        ("attention_forward", 96): Tile(32, 3, rows=128),
        ("attention_forward", 128): Tile(32, 3, rows=128),
        ("attention_forward", 256): Tile(32, 3),
        ("attention_dq", 64): Tile(64, 2),
        ("attention_dq", 96): Tile(64, 2),
        ("attention_dq", 128): Tile(64, 2),
        ("attention_dq", 256): Tile(32, 2),
        ("attention_dkv", 64): Tile(64, 2),
        ("attention_dkv", 96): Tile(32, 3),
        ("attention_dkv", 128): Tile(32, 3),
        ("attention_dkv", 256): Tile(16, 3),
        ("attention_decode", 64): Tile(64, 4),
        ("attention_decode", 96): Tile(64, 3),
        ("attention_decode", 128): Tile(64, 3),
        ("attention_decode", 256): Tile(32, 3),
        ("delta_rule_pass", None): Tile(64, 2),
        ("grouped_product", None): Tile(128, 4),
        ("grouped_outer", None): Tile(128, 4),
        ("loss_logits", None): Tile(128, 4),
    },
}

# Inside `with trying((key, tile)):`, that tile takes the place of the table's. As a user context
# it is part of jit's cache key.
trying = jax.make_user_context(default_value=(None, None))


def tile_of(kernel: str, head_size: int | None = None) -> Tile:
    key, tile = trying.value
    return tile if key == (kernel, head_size) else TILES[instructions()][kernel, head_size]
