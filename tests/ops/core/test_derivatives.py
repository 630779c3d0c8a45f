"""Forward mode and second derivatives, with the ops' own backwards and under "autodiff"."""

import functools

import jax
import numpy as np
import pytest

from tests.derivatives import (
    assert_along,
    autodiff,
    forward_over_reverse,
    mixed_slope,
    reverse_over_forward,
    reverse_over_reverse,
    sampled,
    slope,
)
from tests.ops import references as product_references
from tests.ops.attention import reference as attention_reference
from tests.ops.core import references
from tests.ops.core.cases import CASES, FIRST_CASES
from tests.ops.core.harness import Case, Operand, cast, constant, positive, small
from tests.ops.delta_rule.reference import token_by_token


def delta_rule(q, k, v, log_decay, beta, initial_state, **options):
    cotangents = 0 * v, 0 * initial_state
    found = token_by_token(q, k, v, log_decay, beta, initial_state, *cotangents, **options)
    return found["out"], found["state"]


def attention(q, k, v, bias=None, **options):
    return attention_reference.attention(0 * q, q, k, v, bias, **options)[0]


def rel_pos_attention(q, *others):
    return attention_reference.rel_pos(0 * q, q, *others)[0]


def grouped_matmul(x, w, sizes):
    g = np.zeros((len(x), w.shape[2]))
    return product_references.grouped_matmul_with_gradients(x, w, sizes, g)[0]


REFERENCES = vars(references) | {
    "gated_delta_rule": delta_rule,
    "gated_delta_rule_step": delta_rule,
    "delta_gates": lambda a, b, log_a: (-np.exp(log_a) * np.logaddexp(0, a), references.sigmoid(b)),
    "attention": attention,
    "rel_pos_attention": rel_pos_attention,
    "grouped_matmul": grouped_matmul,
    "linear_cross_entropy": lambda *a: product_references.loss_with_gradients(*a)[0],
}


def given(*values):
    return constant(str(len(values)), lambda rng, shape: np.array(values))


def delta_case(op, length, **options):
    keys, gates = small(f"B {length} 1 4"), f"B {length} 2"
    log_decay = Operand(gates, lambda rng, shape: -positive(rng, shape) / 16)
    beta = Operand(gates, lambda rng, shape: positive(rng, shape) / 2)
    operands = keys, keys, f"B {length} 2 3", log_decay, beta
    return Case(op, *operands, initial_state=Operand("B 2 4 3"), **options)


TWO_DOCUMENTS = constant(
    "B 70", lambda rng, shape: np.broadcast_to(np.arange(70) // 9 > 0, shape) + 0
)
WITH_KERNELS = [
    Case("grouped_matmul", "9 C", "4 C D", given(3, 0, 4, 1)),
    Case("linear_cross_entropy", "4 C", "C D", given(6, -100, 0, 2)),
    Case("attention", "B T 2 4", "B T 1 4", "B T 1 4", bias=Operand("1 2 T T"), causal=True),
    Case("rel_pos_attention", *["B 2 3 1 4"] * 3, "3 4", "5 4"),
    delta_case("gated_delta_rule", 70, segment_ids=TWO_DOCUMENTS),
    delta_case("gated_delta_rule_step", 3),
]
OTHERS = [
    Case("delta_gates", "B C", "B C", "C"),
    Case("softmax_cross_entropy", "4 C", given(2, -100, 0, 0)),
    Case("softmax", "B 1"),  # Its sum is exactly 1.
]
# Every run takes each op that has a kink, a mask, a constant or a loop, and a few of the rest.
ALWAYS = {
    *("relu", "elu", "gelu", "softmax", "linear", "layer_norm", "l2_normalize", "rope_apply"),
    *("softmax_cross_entropy", "sigmoid_cross_entropy", "conv1d", "max_pool2d", "istft"),
    *("vq_encode", "fsq_quantize", "int8_linear", "grouped_matmul", "linear_cross_entropy"),
}


def bent(results, weights):
    """A loss that is not linear, so that its second derivative needs the op's first."""
    floats = [y for y in results if y.dtype.kind == "f"]
    return sum((w * (y + y * y / 4)).sum() for w, y in zip(weights, floats, strict=True))


def exact_loss(case, arrays, weights, v, k, u):
    """`loss(a, b)`, after a step of a along v, and of b along u in operand k."""
    reference = REFERENCES[case.op]
    results = case.call(arrays, reference)
    start = case.call(arrays, case.surrogate) if case.surrogate else []

    @functools.cache
    def loss(a, b):
        moved = [x + a * v[i] if i in case.varied else x for i, x in enumerate(arrays)]
        moved[k] = moved[k] + b * u
        if not case.surrogate:
            return bent(case.call(moved, reference), weights)
        first = results[0] + case.call(moved, case.surrogate)[0] - start[0]
        return bent([first, *results[1:]], weights)

    return loss


def points(case, rng):
    """Operands and a way to draw directions: usual values, and zeros, which hold the kinks.

    From zeros every direction is downhill, and least so for the first entry. The ops promise the
    slope of the negative side, and the first of equal maxima.
    """

    def anywhere(x):
        real, imaginary = rng.uniform(-1, 1, (2, *x.shape))
        return real + 1j * imaginary if x.dtype.kind == "c" else real

    def downhill(x):
        return -np.sort(rng.random(x.size)).reshape(x.shape).astype(x.dtype)

    arrays = case.draw()
    yield arrays, anywhere
    activations = {0, *(i for i in case.varied if case.operands[i].batched)}
    for zeroed in [{0}, activations][: len(activations)]:
        yield [0 * x if i in zeroed else x for i, x in enumerate(arrays)], downhill


@pytest.mark.parametrize(
    "case",
    [
        sampled(
            case,
            id=case.op,
            always=case.op in ALWAYS and (case in FIRST_CASES or case not in CASES),
        )
        for case in CASES + WITH_KERNELS + OTHERS
    ],
)
def test_first_and_second_derivatives_agree_with_differences(case):
    rng, results = np.random.default_rng(0), case.call(case.draw(), REFERENCES[case.op])
    weights = [rng.uniform(-1, 1, y.shape) for y in results if y.dtype.kind == "f"]

    @jax.jit
    def derivatives(floats, others, v):
        def loss(floats):
            return bent(case.call(x for _, x in sorted((floats | others).items())), cast(weights))

        return {
            "forward over reverse": forward_over_reverse(loss, floats, v),
            "reverse over reverse": reverse_over_reverse(loss, floats, v),
            "autodiff": reverse_over_forward(autodiff(loss), floats, v),
        }

    for arrays, direction in points(case, rng):
        v = {i: direction(x) for i, x in enumerate(arrays) if x.dtype.kind in "fc"}
        others = dict(enumerate(cast(arrays)))
        floats = {i: others.pop(i) for i in v}
        found = derivatives(floats, others, dict(zip(v, cast(v.values()), strict=True)))
        for k in floats.keys() - case.varied:  # v moves the constants too, to no effect.
            assert not any(product[k].any() for _, product in found.values())
        for k in case.varied:
            u = direction(arrays[k])
            loss = exact_loss(case, arrays, weights, v, k, u)
            along_v, along_u = (
                slope(lambda a, loss=loss: loss(a, 0)),
                slope(functools.partial(loss, 0)),
            )
            for name, (first, product) in found.items():
                if name == "autodiff":
                    assert_along(first, 1, along_v, "jvp")
                else:
                    assert_along(first[k], u, along_u, f"{name}: operand {k}'s gradient")
                assert_along(product[k], u, mixed_slope(loss), f"{name}: operand {k}")
