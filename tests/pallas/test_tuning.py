"""The command that tries other tiles."""

import pytest

from benchmarks import tune
from brojax.pallas._cards import MMA, WGMMA, instructions
from brojax.pallas._tile_table import TILES, Tile, tile_of
from tests import gates


def test_every_kernel_of_the_table_can_be_tuned():
    assert TILES[MMA].keys() == TILES[WGMMA].keys()
    assert tune.KERNELS.keys() == {kernel for kernel, _ in TILES[MMA]}


@gates.compiled_ways
def test_other_tiles_give_the_same_result(way, capsys):
    with way.active():
        assert tune.main(["--toy", "attention_decode/256", "loss"]) == 0
        overlaps = instructions().overlaps
    _, decode, loss = capsys.readouterr().out.splitlines()
    assert decode.startswith("('attention_decode', 256): Tile(")
    assert decode.endswith("128x4x64 too large" if overlaps else " ms")  # With `mma` it shrinks.
    assert loss.count(" ms") == (4 if overlaps else 5)


@pytest.mark.kernel
def test_a_tile_that_changes_the_result_is_not_chosen(monkeypatch, capsys):
    def work(*_):
        return (lambda x: x * tile_of("loss_logits").size), [(8,)]

    monkeypatch.setitem(tune.KERNELS, "loss_logits", (work, (), [Tile(64, 8)]))
    assert tune.main(["--toy", "loss"]) == 1
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith("('loss_logits', None): Tile(128, 8, 64),")
    assert line.endswith("64x8x64 wrong")
