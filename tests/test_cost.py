"""What the real steps cost on an H100, counted in their compiled programs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from benchmarks.cost import __main__ as command
from benchmarks.cost.hlo import launches
from benchmarks.cost.models import SUBJECTS
from benchmarks.cost.steps import decode_step, train_step
from brojax import ops
from brojax._catalogue import CATALOGUE
from tests import compiler

pytestmark = [pytest.mark.compile, pytest.mark.hopper]
H100 = CATALOGUE["H100"]


def compiled(function, *shapes, dtype=jnp.bfloat16):
    mesh = compiler.absent_mesh()
    operands = (
        jax.ShapeDtypeStruct(x, dtype, sharding=jax.NamedSharding(mesh, jax.P())) for x in shapes
    )
    with jax.default_device(mesh.devices.flat[0]):
        return launches(jax.jit(function).lower(*operands).compile())


def moved(launches):
    return sum(launch.times * launch.bytes for launch in launches)


def every_launch(step):
    return [launch for part in step.parts.values() for launch in part]


def assert_above_the_floors(step):
    for part, floor in step.floors.items():
        assert moved(step.parts[part]) >= floor.bytes, part
        assert sum(launch.times * launch.flops for launch in step.parts[part]) >= floor.flops, part
    assert step.peak >= step.least_peak


def test_products_loops_and_waits_are_counted():
    def function(x, w):
        x = lax.fori_loop(0, 3, lambda _, x: x @ w, x)
        return lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x - 1, x)

    found = compiled(function, (8192, 512), (512, 512))
    (product,) = (launch for launch in found if launch.flops)
    assert product[2:5] == (3, 2 * (2 * 8192 + 512) * 512, 2 * 8192 * 512 * 512)
    assert sum(launch.waits for launch in found) == 1


def test_a_dense_layer_decodes_in_few_launches_that_read_its_weights_once():
    subject = SUBJECTS["Qwen3-0.6B"]
    two, six = (
        decode_step(subject._replace(changes={"num_hidden_layers": n}), H100) for n in (2, 6)
    )
    assert six.graphs == ["CommandBuffer"]
    assert_above_the_floors(six)
    assert len(every_launch(six)) - len(every_launch(two)) <= 4 * 16
    # The head would hide the layers' waste, so four of those are taken alone.
    weights, cache = 2 * (6 * 1024 * 1024 + 3 * 1024 * 3072), 2 * 2 * 4096 * 8 * 128
    assert moved(every_launch(six)) - moved(every_launch(two)) <= 4 * 1.1 * (weights + cache)


def test_qwen3_next_decodes_as_one_graph():
    step = decode_step(SUBJECTS["Qwen3-Next-80B"], H100)
    assert step.graphs == ["CommandBuffer"]
    assert_above_the_floors(step)
    assert moved(every_launch(step)) <= 1.1 * sum(floor.bytes for floor in step.floors.values())
    assert not [x for x in every_launch(step) if x.waits or x.scope.endswith("sort")]
    mixing = [x for x in step.parts["delta_net"] if not x.scope.endswith(("dot_general", "slice"))]
    assert [x.name for x in mixing[1::2]] == ["delta_net_token"] * 3
    assert len(mixing) == 2 * 3
    assert moved(step.parts["other"]) < 1e6  # A copy of one state would be 4 MB.


@pytest.mark.early
def test_qwen3_next_trains_with_no_wait_and_little_waste():
    step = train_step(SUBJECTS["Qwen3-Next-80B"], H100)
    assert_above_the_floors(step)
    assert not any(launch.waits for launch in every_launch(step))
    assert moved(step.parts["experts"]) / 4 <= 30e9
    assert moved(step.parts["update"]) <= 1.01 * step.floors["update"].bytes
    assert not [x for x in every_launch(step) if x.name.startswith("copy") and x.bytes > 1e9]


def test_the_loss_moves_a_third_of_what_float32_logits_do_between_its_products():
    def between_products(implementation):
        def loss(x, w, targets):
            targets = targets.astype(jnp.int32)
            return ops.linear_cross_entropy(x, w, targets, implementation=implementation)

        found = compiled(jax.value_and_grad(loss, (0, 1)), (8192, 2048), (2048, 151936), (8192,))
        return moved(x for x in found if x.times == 4 and not x.flops) / 4

    assert between_products("pallas") <= between_products("xla") / 3


def test_the_command_prints_each_part(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["cost", "0.6B/decode", "--card", "H200", "--launches"])
    command.main()
    rows = {
        row.split()[0]: row.split()[1:]
        for row in capsys.readouterr().out.splitlines()
        if row.strip()
    }
    assert {"self_attention", "mlp", "attention_decode", "all"} < rows.keys()
    head = 2 * 1024 * 151936
    assert float(rows["head"][-1]) == pytest.approx(1e3 * head / 4.8e12, rel=0.02)
