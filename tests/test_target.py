"""Where the target is read from, and that a program follows it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from brojax import ops
from brojax._target import Card, Target, target
from brojax.ops._vjp import define_op
from tests import cards, compiler, gates

H100 = Card(cards.H100, 90, 132, 227 * 1024)
QKV = [jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)] * 3


@pytest.mark.parametrize(
    ("name", "generation", "kibibytes"),
    [
        ("NVIDIA H100 PCIe", 90, 227),
        ("NVIDIA GH200 480GB", 90, 227),
        ("NVIDIA A100-SXM4-80GB", 80, 163),
        ("NVIDIA A10", 86, 99),
        ("NVIDIA GeForce RTX 4090", 89, 99),
        ("NVIDIA B200", 100, 227),
        ("NVIDIA RTX A4000", 0, 0),  # It is no A40.
        ("NVIDIA H1000", 0, 0),
    ],
)
def test_an_absent_card_is_known_by_its_name(name, generation, kibibytes):
    with jax.sharding.use_abstract_mesh(cards.mesh_of_cards(name, 114, data=4)):
        assert target() == Target("gpu", 4, Card(name, generation, 114, 1024 * kibibytes))


@pytest.mark.parametrize(("capability", "generation"), [("9.0", 90), ("12.0", 120), ("gfx942", 0)])
def test_an_attached_card_speaks_for_itself(attach, capability, generation):
    attach("Unlisted", capability)
    assert target().card == Card("Unlisted", generation, 78, 100 * 1024)
    with jax.default_device("cpu"), cards.tracing_for("Unlisted", 78):
        assert target().card == Card("Unlisted", generation, 78, 100 * 1024)


def test_a_cpus_mesh_or_default_device_wins_over_an_attached_card(attach):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    attach(cards.H100, "9.0")
    for context in (
        lambda: jax.set_mesh(mesh),
        lambda: jax.default_device("cpu"),
        lambda: jax.default_device(mesh.devices[1]),
    ):
        with context():
            assert target() == Target("cpu", 2)
            assert "pallas" not in str(jax.make_jaxpr(ops.attention)(*QKV))


@pytest.mark.kernel
def test_one_jitted_function_gets_each_targets_program():
    @jax.jit
    def gradient(q, k, v):
        return jax.grad(lambda q: ops.attention(q, k, v).sum())(q)

    for name, has_kernels in [(None, False), (cards.H100, True), ("New", False), (None, False)]:
        with cards.tracing_for(name) if name else contextlib.nullcontext():
            text = gradient.trace(*QKV).lower(lowering_platforms=("cuda",)).as_text()
        assert ("attention_dq" in text) == has_kernels
        # The XLA backward has one barrier on any device. The others are a CPU's.
        assert (text.count("stablehlo.optimization_barrier") > 1) == (name is None)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["Tesla T4", "New"])
def test_a_kernel_by_name_says_which_card_it_needs(name):
    refusal = pytest.raises(NotImplementedError, match=f"needs .* sm_120, and this is {name}")
    with cards.tracing_for(name), refusal:
        jax.eval_shape(lambda *qkv: ops.attention(*qkv, implementation="pallas"), *QKV)


@pytest.mark.kernel
def test_an_older_card_that_is_not_the_default_device_is_refused_before_the_compiler_aborts():
    with pytest.raises(NotImplementedError, match=r"for A100 only where `jax\.default_device`"):
        gates.lower(ops.attention, *QKV, mesh=cards.mesh_of_cards("A100"))


def test_a_backward_that_is_traced_after_the_block_has_the_blocks_target(attach):
    seen = []
    op = define_op(
        lambda x: (seen.append(target().platform) or x, None),
        lambda _, g: (seen.append(target().platform) or g,),
    )

    @jax.jit
    def on_the_cpu(x):
        with jax.default_device("cpu"):
            return op(x)

    attach(cards.H100, "9.0")
    jax.eval_shape(jax.grad(on_the_cpu), np.float32(1))
    assert seen == ["cpu"] * 3


@pytest.mark.compile
@pytest.mark.hopper
def test_the_compilers_h100_is_the_tables():
    mesh = compiler.absent_mesh(2)
    with jax.set_mesh(mesh):
        assert target() == Target("gpu", 2, H100)
    with jax.default_device(mesh.devices[0]):
        assert target().card == H100
