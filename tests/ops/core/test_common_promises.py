"""What holds for every op: values, gradients, dtypes, transformations, meshes and residuals."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.ops.core.cases import CASES, FIRST_CASES
from tests.ops.core.harness import assert_correct, assert_matches, cast, expectation, size_of
from tests.support import saved_shapes

ALWAYS_FLOAT32 = ("loss", "entropy", "stft", "timestep_embedding")
MIX_THE_BATCH = ("batch_norm", "mse_loss")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.op for case in cases])


@each(CASES)
def test_results_and_gradients_at_usual_single_and_empty_sizes(case):
    single = dict.fromkeys(case.axes, 1) | {"B": None}
    empty = [single | {"B": 1, axis: 0} for axis in case.axes if axis not in case.filled]
    assert_correct(case, {}, single, *empty)


@each(CASES)
def test_bfloat16_with_float32_parameters_and_float16_throughout(case):
    (arrays, cotangents), expected = expectation(case, 0)
    mixed = [
        cast([x], jnp.bfloat16 if i == 0 or operand.batched else np.float32)[0]
        for i, (x, operand) in enumerate(zip(arrays, case.operands, strict=True))
    ]
    inputs = {"bfloat16": mixed, "float16": cast(arrays, np.float16)}
    run = jax.jit(
        lambda inputs, g: {k: case.results_and_gradients(x, g) for k, x in inputs.items()}
    )
    for dtype, (results, grads) in run(inputs, cast(cotangents)).items():
        assert results[0].dtype == ("float32" if case.op.endswith(ALWAYS_FLOAT32) else dtype)
        assert all(y.dtype == np.int32 for y in results if y.dtype.kind == "i")
        assert [g.dtype for g in grads] == [inputs[dtype][i].dtype for i in case.varied]
        assert_matches((results, grads), expected, dtype)


@each([case for case in CASES if case.op.endswith(("update", "upsample", "unfold2d"))])
def test_numpys_float64_is_taken_as_float32_without_a_warning(case):
    assert jax.eval_shape(lambda: case.call(case.draw()))[0].dtype == np.float32


@each(FIRST_CASES)
def test_vmap_over_every_operand_of_a_checkpointed_op(case):
    inputs, expected = jax.tree.map(
        lambda *xs: np.stack(xs), expectation(case, 0), expectation(case, 7)
    )
    run = jax.vmap(lambda *inputs: case.results_and_gradients(*inputs, jax.checkpoint))
    assert_matches(jax.jit(run)(*map(cast, inputs)), expected)


@each([case for case in CASES if case.saves is not None])
def test_the_backward_saves_no_more_than_is_documented(case):
    arrays = cast(case.draw())
    allowed = Counter(map(size_of, case.saves)) + Counter(
        x.size
        for x, operand in zip(arrays, case.operands, strict=True)
        if not (operand.batched and operand.varied)
    )
    saved = Counter(np.prod(shape) for shape in saved_shapes(case.call, arrays) if shape)
    assert saved <= allowed


@each([case for case in CASES if any(x.axes and not x.varied for x in case.operands)])
def test_no_gradient_reaches_a_constant(case):
    def total(arrays):
        return sum(y.astype(np.float32).sum() for y in case.call(arrays))

    grads = jax.jit(jax.grad(total, allow_int=True))(cast(case.draw()))
    for g, operand in zip(grads, case.operands, strict=True):
        assert operand.varied or g.dtype == jax.dtypes.float0 or not np.any(g)


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        pytest.param(case, mode, id=f"{case.op}-{mode}")
        for case in FIRST_CASES
        for mode in ("explicit", "shard_map")  # On Explicit axes an op runs its Auto program.
        if not (mode == "shard_map" and case.op in MIX_THE_BATCH)
    ],
)
def test_a_batch_split_over_two_devices(case, mode):
    (arrays, cotangents), expected = expectation(case, 0)
    mesh, split = jax.make_mesh((2,), ("data",), (AxisType.Explicit,)), jax.P("data")
    specs = [split if operand.batched else jax.P() for operand in case.operands]

    def on_mesh(call):
        if mode == "shard_map":
            return jax.shard_map(call, in_specs=(specs,), out_specs=split)
        return call

    with jax.set_mesh(mesh):
        run = jax.jit(lambda *inputs: case.results_and_gradients(*inputs, on_mesh))
        g_specs = [split if g.shape[:1] == (2,) else jax.P() for g in cotangents]
        results, grads = run(*jax.device_put((cast(arrays), cast(cotangents)), (specs, g_specs)))
    assert_matches((results, grads), expected)
    if mode == "explicit" and results[0].ndim:
        assert results[0].sharding.spec[0] == "data"


@each(FIRST_CASES)
def test_each_operand_is_checked(case):
    arrays = cast(case.draw())
    if case.op not in ("timestep_embedding", "window_partition", "window_reverse"):
        with pytest.raises(TypeError, match=f"^{case.op}: .* is int32; it needs a"):
            case.call([arrays[0].real.astype(np.int32), *arrays[1:]])
    any_batch_axes = case.op in ("matmul", "embedding")
    for i in range(1, 0 if any_batch_axes else len(arrays)):
        wrong = np.broadcast_to(arrays[i], (3, 3, 3, 3, *arrays[i].shape))
        with pytest.raises(ValueError, match=rf"^{case.op}: .* has shape \[3, 3, 3, 3.*; it needs"):
            case.call([*arrays[:i], wrong, *arrays[i + 1 :]])
