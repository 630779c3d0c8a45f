import jax
import jax.numpy as jnp
import pytest

from brojax import _compat, ops
from brojax.ops._implementation import Backend, choose
from brojax.pallas._cards import WGMMA, InstructionSet
from tests import cards
from tests.support import compilations

TABLE = (
    Backend(jnp.sin, None, WGMMA, lambda obstacle: obstacle),
    Backend(jnp.cos, None),
)


def sine_or_cosine(x, implementation=None, obstacle=None):
    return choose("toy", "attention", TABLE, implementation, obstacle).forward(x)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("card", "obstacle", "chosen"),
    [("H100", None, 0), ("H100", "cannot", 1), ("A100", None, 1), ("B200", None, None)],
)
def test_a_call_gets_the_first_row_that_serves_it_on_its_card(card, obstacle, chosen):
    table = TABLE[0], Backend(jnp.tan, None, InstructionSet((80, 90), "two cards")), TABLE[1]
    with cards.tracing_for(card):
        choice = choose("toy", "attention", table, None, obstacle)
    assert choice.kernels is (None if chosen is None else table[chosen])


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
    with pytest.raises(NotImplementedError, match="needs a Hopper GPU, and this is cpu"):
        jax.vmap(lambda x: sine_or_cosine(x, "pallas"))(jnp.zeros(2))


def test_an_old_jax_says_which_version_the_kernels_need(monkeypatch):
    monkeypatch.setattr(_compat, "HAS_PALLAS", False)
    with pytest.raises(NotImplementedError, match=r"needs JAX 0\.11\.2"):
        sine_or_cosine(0.0, "pallas")


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="name is 'cudnn'"):
        ops.use_implementation("cudnn")
