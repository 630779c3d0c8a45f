"""The emulator's `mma` and `cp.async`: right on plain matmuls, and alert to their hazards."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas import _tiles
from brojax.pallas._cards import acting_as
from brojax.pallas._launch import index_along, launch
from brojax.pallas._layouts import TILE, tiled
from tests.emulator.blocks import execute
from tests.emulator.faults import Hazard, HazardError
from tests.emulator.memory import GLOBAL_START
from tests.emulator.stand_in import listing
from tests.pallas.mutations import drop, edit

pytestmark = pytest.mark.emulate
RNG = np.random.default_rng(0)


def integers(*shape, dtype=np.float16):
    """Their products and sums are exact."""
    return RNG.integers(-8, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_the_fragments_are_those_that_jax_uses_on_cards(dtype):
    """Mosaic places every entry here, by plain loads and stores. No code of brojax's takes part."""
    a, b, c = integers(128, 32, dtype=dtype), integers(24, 32, dtype=dtype), integers(128, 24)
    layouts = plgpu.Layout.MMA_LHS(dtype), plgpu.Layout.MMA_RHS(dtype), TILE
    out = jax.ShapeDtypeStruct(c.shape, jnp.float32)

    def body(a, b, c, out):
        refs = a, b.transpose((1, 0)), c
        a, b, c = (
            plgpu.load(ref, layout=layout, optimized=False)
            for ref, layout in zip(refs, layouts, strict=True)
        )
        store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE))
        store(lambda _, out, x: x.store_untiled(out, optimized=False))(
            out, plgpu.mma(c.astype(jnp.float32), a, b)
        )

    lanes = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    kernel = plgpu.kernel(body, out_type=out, compiler_params=lanes, kernel_name="plain")
    (actual,) = execute(listing(kernel, a, b, c), [a, b, c], [out])
    np.testing.assert_array_equal(actual, np.float64(a) @ np.float64(b).T + c)


def toy(a, b):
    """`a @ b` by two workers, in steps of 32. The last tiles reach past both arrays."""

    def body(inputs, out, scratch):
        (a, b), (ring, staging), block = inputs, scratch, index_along("block")

        def sources(step):
            summed = _tiles.span(step, 32)
            return {"a": a.at[_tiles.span(block, 128), summed], "b": b.at[summed]}.get

        def compute(worker, ring):
            def add(step, sums):
                tiles = ring.wait(step)
                ours = tiles["a"].at[_tiles.span(worker, 64)]
                return _tiles.matmul(ours, tiles["b"], add_to=sums)

            sums = _tiles.fold(0, steps, add, _tiles.full((64, 16), 0.0))
            _tiles.store(sums, staging.at[worker], out.at[_tiles.span(2 * block + worker, 64)])

        steps = 0 * block + 5
        _tiles.stream(2, [ring], steps, sources, compute)

    with acting_as("RTX 4090"):
        ring = _tiles.ring(2, a=tiled(3, 128, 32, dtype=a.dtype), b=tiled(3, 32, 16, dtype=b.dtype))
        scratch = ring, tiled(2, 64, 16, dtype=jnp.float32)
        return launch(body, (a, b), OUT, scratch, name="toy", grid={"block": 2}, warpgroups=2)


A, B = integers(150, 136), integers(136, 16)
OUT = jax.ShapeDtypeStruct((150, 16), jnp.float32)


@functools.cache
def compiled():
    return listing(toy, A, B)


def test_the_toy_is_right():
    np.testing.assert_array_equal(execute(compiled(), [A, B], [OUT])[0], np.float64(A) @ B)


WAIT = r"cp\.async\.wait_group"
BLOCK_BARRIER = r"bar\.sync 0"
OWN_BARRIER = "mov.u32 %r0, %tid.x; shr.u32 %r0, %r0, 7; add.u32 %r0, %r0, 1; bar.sync %r0, 128"
READ = r"ldmatrix\S+\s+\{[^}]*\}, (\[[^\]]*\]);"
LOAD = rf"mov.b64 %rd0, {GLOBAL_START}; cp.async.cg.shared.global \1, [%rd0], 16, !%p0;"
MUTANTS = {
    "no wait": (Hazard.EARLY_USE, drop(WAIT)),
    "a wait that leaves one group too many": (Hazard.EARLY_USE, edit(f"{WAIT} 1", r"\g<0>0")),
    "no group": (Hazard.EARLY_USE, drop(r"cp\.async\.commit_group")),
    "no barrier after the wait": (Hazard.RACE_AFTER_WRITE, drop(BLOCK_BARRIER)),
    "a barrier for each warpgroup": (Hazard.RACE_AFTER_READ, edit(BLOCK_BARRIER, OWN_BARRIER)),
    "the barrier before the wait": (
        Hazard.EARLY_USE,
        edit(rf"(?s)({WAIT} 1;)(.*?)({BLOCK_BARRIER};)", r"\3\2\1"),
    ),
    "no barrier between a read and a load": (
        Hazard.RACE_AFTER_READ,
        edit(READ, rf"\g<0> {LOAD}", -1),
    ),
    "a load past the end": (Hazard.OUT_OF_BOUNDS, edit(r"16, !inside", "16, !%p0")),
    "a store past the end": (Hazard.OUT_OF_BOUNDS, edit("@inside ", "")),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_each_hazard_is_caught(name):
    hazard, mutate = MUTANTS[name]
    with pytest.raises(HazardError) as caught:
        execute(mutate(compiled()), [A, B], [OUT])
    assert caught.value.hazard is hazard
