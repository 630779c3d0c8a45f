"""The emulator on Hopper: right on a kernel that cards are known to run, and alert to hazards."""

import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from brojax.pallas import _tiles
from brojax.pallas._launch import index_along, launch
from brojax.pallas._layouts import TILE, tiled
from tests.emulator.blocks import execute
from tests.emulator.faults import Hazard, HazardError
from tests.emulator.memory import GLOBAL_START
from tests.emulator.stand_in import emulated_kernel, listing
from tests.pallas.attention_cases import operands, reference
from tests.pallas.mutations import after, drop, edit
from tests.support import assert_close

pytestmark = [pytest.mark.emulate, pytest.mark.hopper]


def test_jaxs_own_attention_is_right():
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    q, k, v, *rest = operands(2, 256, 256, 2, 1, 128, dtype=jnp.float16, causal=True, scale=1.0)
    q = q / 8  # It does not scale the scores.
    on_the_emulator = types.SimpleNamespace(**vars(plgpu) | {"kernel": emulated_kernel})
    with mock.patch.object(attention_mgpu, "plgpu", on_the_emulator):
        out = attention_mgpu.attention(q, k, v, attention_mgpu.TuningConfig(64, 64, 2, causal=True))
    assert_close(out, reference(q, k, v, *rest)[0], 4e-4)


def toy(x):
    """`y·y + y·x₁ + x₁` with y = 2·x₀, for x [B, 2, 64, 64]. Its buffers change hands often."""

    def body(x_ref, out_ref, scratch):
        loaded, stored, ready = scratch
        b = index_along("batch")
        _tiles.fetch([(x_ref.at[b, 0], loaded)], ready)
        _tiles.wait_for_loads(ready)
        stored[...] = 2 * plgpu.layout_cast(loaded[...], TILE)
        total = _tiles.matmul(stored, stored)
        _tiles.fetch([(x_ref.at[b, 1], loaded)], ready)
        _tiles.wait_for_loads(ready)
        total = _tiles.matmul(stored, loaded, add_to=total, only_copied=True)
        _tiles.store(total + loaded[...].astype(jnp.float32), stored, out_ref.at[b])

    scratch = *[tiled(64, 64, dtype=x.dtype)] * 2, _tiles.barrier(1)
    out = jax.ShapeDtypeStruct(EXPECTED.shape, x.dtype)
    return launch(body, x, out, scratch, name="toy", grid={"batch": len(x)})


X = np.random.default_rng(0).standard_normal((4, 2, 64, 64)).astype(np.float16)
Y, X1 = 2 * np.float64(X[:, 0]), np.float64(X[:, 1])
EXPECTED = Y @ Y + Y @ X1 + X1


@functools.cache
def compiled():
    return listing(toy, X)


def run(text):
    return execute(text, [X], [jax.ShapeDtypeStruct(EXPECTED.shape, X.dtype)])[0]


def test_the_toy_is_right():
    assert_close(run(compiled()), EXPECTED, 4e-4)


def skip_wait(place):
    return edit(r"mbarrier\.try_wait\S+ (\w+),[^;]*;", r"mov.pred \1, 1;", place)


BARRIER, FENCE = r"bar\.sync\s+%r\d+", r"fence\.proxy"
STORE = r"stmatrix\S+\s+\[(%rd\d+)\+(\d+)\]"
GRID = r"(call \w+ @mosaic_gpu_(?:build_kernel_spec|launch_kernel)\(ptr %\w+), i32 4, i32 1"
# Each of these finds an instruction, and reaches on to the place where it is repeated.
STORE_TO_COPY = rf"(?s)({STORE}[^;]*;)(?:(?!stmatrix).)*bulk\.commit_group;"
STORE_TO_WAIT = STORE_TO_COPY + r"\s.*?bulk\.wait_group[^;]*;"
LOAD_TO_COPY = r"(?s)(@%p\d+ cp\.async\S+\s+)\[%r\d+\]([^;]*;).*(\[%r\d+\]);.*?bulk\.commit_group;"
LOAD_TO_WGMMA = r"(?s)(@%p\d+ cp\.async[^;]*;).*wgmma\.wait_group[^;]*;"
READ_TO_FENCE = rf"(?s)(ldmatrix[^;]*;).*?{FENCE}[^;]*;"
INTO_X = f"mov.b64 %rd0, {GLOBAL_START}; st.global.b32 [%rd0], 0"
PAST_X = f"mov.b64 %rd0, {GLOBAL_START + X.nbytes}; ld.global.b32 %r0, [%rd0]"

MUTANTS = {
    Hazard.BAD_LAUNCH: {
        "too long a grid": edit(GRID, r"\1, i32 4, i32 65536"),
        "rows wider than their swizzle": edit(r"(init_tma_desc.*)i64 128", r"\1i64 64"),
    },
    Hazard.OUT_OF_BOUNDS: {
        "a store past shared memory": edit(STORE, r"st.shared.v4.b32 [\1+32768]", 0),
        "a read past global memory": after(r"fence\.mbarrier_init", PAST_X, 0),
    },
    Hazard.MISALIGNED: {
        "a row off by 8": edit(r"(stmatrix\S+\s+\[%rd\d+)\+8192", r"\1+8200", 0),
        "a box from column 1": edit(r"(cp\.async\.bulk\.tensor[^{;]*\{)\s*%r\d+", r"\g<1>1", 0),
    },
    Hazard.TWO_WRITERS: {
        "every block is the first": edit(r"%ctaid\.x", "0"),
        "a store into the input": after(r"fence\.mbarrier_init", INTO_X, 0),
    },
    Hazard.DEADLOCK: {
        "no arrival": drop(r"mbarrier\.arrive", 0),
        "no load": drop(r"cp\.async\.bulk\.tensor", 0),
    },
    Hazard.BARRIER_OVERFLOW: {"too low a count": edit(r"(mbarrier\.init[^;]*,) %r\d+;", r"\1 64;")},
    Hazard.EARLY_USE: {"no wait before a read": skip_wait(0), "none before a wgmma": skip_wait(1)},
    Hazard.EARLY_REUSE: {
        "a store under a copy": edit(STORE_TO_COPY, r"\g<0> \1"),
        "a load under a copy": edit(LOAD_TO_COPY, r"\g<0> \1\3\2"),
    },
    Hazard.EARLY_EXIT: {"no wait for the last copy": drop(r"cp\.async\.bulk\.wait_group")},
    Hazard.EARLY_REGISTER: {
        "no wait for the last wgmma": drop(r"wgmma\.wait_group", 1),
        "a write to a sum": after(r"wgmma\.mma_async\S+ \{(%r\d+)", r"mov.b32 \1, 0", 0),
    },
    Hazard.RACE_AFTER_WRITE: {
        "a read of another warp's rows": after(STORE, r"ld.shared.b32 %r0, [\1+6144]", 0)
    },
    Hazard.RACE_AFTER_READ: {
        "no barrier between a wgmma and a load": edit(LOAD_TO_WGMMA, r"\g<0> \1"),
        "no barrier between a wgmma and a store": drop(BARRIER, 5),
        "no barrier between a copy and a store": edit(STORE_TO_WAIT, r"\g<0> \1"),
    },
    Hazard.UNFENCED_STORE: {
        "no fence before a wgmma": drop(FENCE, 0),
        "no barrier after that fence": drop(BARRIER, 3),
        "no fence before a copy": drop(FENCE, 1),
    },
    Hazard.UNFENCED_LOAD: {"a read after the fence": edit(READ_TO_FENCE, r"\g<0> \1", 0)},
}


@pytest.mark.parametrize(
    ("hazard", "name"), [(hazard, name) for hazard in Hazard for name in MUTANTS[hazard]]
)
def test_each_hazard_is_caught(hazard, name):
    with pytest.raises(HazardError) as caught:
        run(MUTANTS[hazard][name](compiled()))
    assert caught.value.hazard is hazard


def test_what_no_store_reached_is_nan():
    assert np.isnan(run(edit(GRID, r"\1, i32 3, i32 1")(compiled()))[3]).all()


@pytest.mark.parametrize("unknown", ["popc.b32", "add.sat.s32", "add.rz.f32", "cvt.rzi.s32.f32"])
def test_an_unknown_instruction_or_modifier_is_an_error_even_if_never_reached(unknown):
    with pytest.raises(NotImplementedError, match=f"does not know the instruction {unknown}"):
        run(after(r"\bret\b", f"{unknown} %r1, %r1", 0)(compiled()))
