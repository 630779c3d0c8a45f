"""The gates and the kernels' shared pieces, on a small batched matmul."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._layouts import tiled
from brojax.sharding import per_shard
from tests import compiler, gates
from tests.pallas.structure import structures
from tests.support import assert_close, normal


def gram(x, *, wait_too_late=False, spare_tiles=1):
    """`xᵀx` plus each entry's row, for x [B, 64, 64]."""

    def body(x_ref, out_ref, scratch):
        tile, staging, ready = scratch
        b = index_along("batch")
        plgpu.copy_gmem_to_smem(x_ref.at[b], tile, ready)
        if not wait_too_late:
            plgpu.barrier_wait(ready)
        rows = _tiles.iota((64, 64), 0).astype(jnp.float32)
        product = _tiles.matmul(tile, tile, add_to=rows, transpose_a=True)
        if wait_too_late:
            plgpu.barrier_wait(ready)
        _tiles.store(product, staging.at[0], out_ref.at[b])

    def kernel(x):
        scratch = (
            tiled(64, 64, dtype=x.dtype),
            tiled(spare_tiles, 64, 64, dtype=jnp.float32),
            plgpu.Barrier(),
        )
        out = jax.ShapeDtypeStruct(x.shape, jnp.float32)
        return launch(body, x, out, scratch, name="gram", grid={"batch": len(x)})

    return per_shard(kernel, x, axes=("b",), result_axes="b")


X = normal(0, 2, 64, 64, dtype=jnp.bfloat16)
EXPECTED = np.asarray(X, np.float64).mT @ np.asarray(X, np.float64) + np.arange(64)[:, None]


@pytest.mark.kernel
def test_a_planted_race_is_caught_even_if_a_clean_kernel_follows():
    with pytest.raises(gates.RaceError):
        gates.interpret(lambda x: (gram(x, wait_too_late=True), gram(x)), X)
    assert_close(gates.interpret(gram, X), EXPECTED)


@pytest.mark.kernel
def test_lowering_names_the_kernels_and_refuses_too_much_shared_memory():
    assert gates.lower(gram, X) == ["gram"]
    with pytest.raises(ValueError, match="shared memory"):
        gates.lower(functools.partial(gram, spare_tiles=15), X)


@pytest.mark.kernel
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_kernel_runs_on_each_devices_share(mode):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    function = gram
    if mode == "shard_map":
        function = jax.shard_map(gram, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    out = gates.interpret(function, jax.device_put(X, jax.NamedSharding(mesh, jax.P("data"))))
    assert out.addressable_shards[0].data.shape == (1, 64, 64)
    assert_close(out, EXPECTED)


@pytest.mark.kernel
@pytest.mark.parametrize(("slots", "wgmma"), [(1, True), (2, True), (2, False)])
def test_a_loop_that_stalls_or_has_no_wgmma_is_caught(slots, wgmma):
    def body(x_ref, _, scratch):
        tiles, ready = scratch

        @pl.loop(0, 4)
        def _(step):
            ahead, tile = (step + slots - 1) % slots, tiles.at[step % slots]
            _tiles.fetch([(x_ref.at[0], tiles.at[ahead])], ready, ahead)
            plgpu.barrier_wait(ready.at[step % slots])
            product = _tiles.matmul(tile, tile) if wgmma else tile[...] * tile[...]
            tile[...] = product.astype(tile.dtype)

    scratch = tiled(slots, 64, 64, dtype=X.dtype), plgpu.Barrier(num_barriers=slots)
    out = jax.ShapeDtypeStruct(X.shape, X.dtype)
    traced = jax.make_jaxpr(lambda x: launch(body, x, out, scratch, name="loop", grid={"b": 3}))(X)
    assert structures(traced.jaxpr) == {"loop": (3, 1, int(not wgmma), [slots > 1])}


@pytest.mark.compile
@pytest.mark.hopper
def test_compiling_reports_what_a_kernel_uses():
    (kernel,) = compiler.compile_for_card(gram, X).kernels
    assert (kernel.name, kernel.products, kernel.spilled_bytes) == ("gram", 4, 0)
    assert kernel.registers > 32
    assert 0 < kernel.shared_bytes - 64 * 64 * (2 + 4) < 2048
    assert not kernel.serialised


def test_a_spill_and_a_serialised_wgmma_are_read_from_the_report():
    report = """.entry k(
$L__func_end
ptxas info : Potential Performance Loss: wgmma.mma_async instructions are serialized due to \
insufficient register resources for the function 'k'
ptxas info : Function properties for k
  8 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads
ptxas info : Used 40 registers"""
    kernel = compiler._read_report(report, "name", "k", 0, None)
    assert (len(kernel.serialised), kernel.spilled_bytes, kernel.registers) == (1, 12, 40)
