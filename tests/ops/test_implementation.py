import jax
import jax.numpy as jnp
import pytest

from brojax import _compat, ops
from brojax.ops._implementation import Backend, choose
from brojax.pallas._cards import acting_as, instructions, kernel_card
from tests import cards
from tests.support import compilations

TABLE = (
    Backend(jnp.sin, None, lambda obstacle: obstacle),
    Backend(jnp.cos, None),
)


def sine_or_cosine(x, implementation=None, obstacle=None):
    return choose("toy", "attention", TABLE, implementation, obstacle).forward(x)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("card", "obstacle", "chosen"),
    [("H100", None, 0), ("H100", "cannot", 1), ("A100", None, 0), ("Tesla T4", None, None)],
)
def test_a_call_gets_the_first_row_that_serves_it_on_its_card(card, obstacle, chosen):
    table = TABLE[0], Backend(jnp.tan, None), TABLE[1]
    with cards.tracing_for(card):
        choice = choose("toy", "attention", table, None, obstacle)
    assert choice.kernels is (None if chosen is None else table[chosen])


@pytest.mark.parametrize(
    ("card", "other", "expected"),
    [
        ("H200", None, ("wgmma", 227)),
        ("B200", None, ("mma", 227)),
        ("H100", "A100", ("mma", 163)),
        ("A100", "RTX 4090", ("mma", 99)),
        ("H100", "rtx5090", ("mma", 99)),
    ],
)
def test_a_card_can_take_a_smaller_cards_kernels(card, other, expected):
    with cards.tracing_for(card), acting_as(other):
        assert (instructions().name, kernel_card().shared_memory // 1024) == expected


@pytest.mark.parametrize(("card", "other"), [("L4", "A100"), ("B200", "H100"), ("H100", "mma")])
def test_kernels_that_the_card_cannot_run_are_refused(card, other):
    refusal = pytest.raises(ValueError, match=f"BROJAX_KERNELS_FOR is '{other}'")
    with cards.tracing_for(card), acting_as(other), refusal:
        kernel_card()


@pytest.mark.kernel
def test_one_jitted_function_follows_each_preference():
    jitted = jax.jit(sine_or_cosine)
    for name, expected in [("pallas", ".sine"), ("xla", ".cosine"), (None, ".cosine")]:
        with ops.use_implementation(name):
            assert expected in jitted.trace(0.0).lower(lowering_platforms=("cuda",)).as_text()


def test_a_preference_that_cannot_be_met_runs_on_xla():
    with ops.use_implementation("pallas"), compilations() as compiled:
        assert jax.jit(lambda x: sine_or_cosine(x))(0.0) == 1
        assert sine_or_cosine(0.0, obstacle="takes no float32") == 1
    assert compiled


@pytest.mark.kernel
def test_an_argument_that_cannot_be_met_raises():
    with pytest.raises(NotImplementedError, match="toy: the Pallas kernel takes no float32"):
        sine_or_cosine(0.0, "pallas", "takes no float32")
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU, and this is cpu"):
        jax.vmap(lambda x: sine_or_cosine(x, "pallas"))(jnp.zeros(2))


def test_an_old_jax_says_which_version_the_kernels_need(monkeypatch):
    monkeypatch.setattr(_compat, "HAS_PALLAS", False)
    with pytest.raises(NotImplementedError, match=r"needs JAX 0\.11\.2"):
        sine_or_cosine(0.0, "pallas")


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="name is 'cudnn'"):
        ops.use_implementation("cudnn")
