"""Every kernel fits every card, for all that the ops admit. No body is traced, so this is quick."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import pytest

from brojax._target import absent_card
from brojax.pallas import attention
from brojax.pallas._launch import size_in_bytes
from brojax.pallas._stand_in import stand_in
from tests import cards
from tests.pallas import test_delta_rule as delta_rule
from tests.pallas import test_products as products
from tests.pallas.attention_cases import forward_and_backward, operands

pytestmark = pytest.mark.kernel
FOR_REDUCTIONS = {"attention_forward", "attention_decode", "loss_logits", "delta_rule_pairs"}


@contextlib.contextmanager
def checking(card):
    """Mosaic aligns each buffer to 1 KiB, and adds 2 KiB to a kernel that reduces."""
    seen = []

    def measure(body, *, out_type, scratch_types, kernel_name, **_):
        sizes = (-(-size_in_bytes(x) // 1024) * 1024 for x in scratch_types)
        seen.append((sum(sizes) + 2048 * (kernel_name in FOR_REDUCTIONS), kernel_name))
        return lambda *_: [jnp.zeros(x.shape, x.dtype) for x in out_type]

    with cards.tracing_for(card, 8), stand_in(measure):
        yield
    assert max(seen)[0] <= absent_card(card).shared_memory, max(seen)


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("card", ["A100", "L4"])
def test_attention(card, size):
    grids = [{"grid": (16, width - 16)} for width in range(32, 257 - size, 32)]
    for options in ({}, {"bias": (1, 1, 1, 1)}, *grids):
        keys = 16 * options["grid"][1] if "grid" in options else 1024
        with checking(card):
            jax.eval_shape(
                forward_and_backward, *operands(1, 1024, keys, 4, 4, size, **options, random=False)
            )
    with checking(card):
        jax.eval_shape(attention.decode, *operands(1, 1, 1024, 4, 4, size, random=False)[:5])


@pytest.mark.parametrize("card", ["A100", "L4"])
def test_the_delta_rule_and_the_products(card):
    shaped = products.shaped
    with checking(card):
        for dk, dv in itertools.product((64, 128), repeat=2):
            jax.eval_shape(delta_rule.train, *delta_rule.shapes(128, 16, dk=dk, dv=dv))
        for rows, dtype in itertools.product((128, 4096), (jnp.bfloat16, jnp.float16, jnp.float32)):
            w, sizes = shaped(1, 256, 256, dtype=dtype), shaped(1, dtype=jnp.int32)
            jax.eval_shape(products.grouped, shaped(rows, 256), w, sizes, shaped(rows, 256))
