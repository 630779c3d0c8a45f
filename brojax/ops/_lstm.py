"""The long short-term memory recurrence."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from brojax.ops._checks import Checks
from brojax.ops._dense import linear_backward, project
from brojax.ops._vjp import define_op, widen
from brojax.sharding import vary_like

State = tuple[Float[Array, "*batch H"], Float[Array, "*batch H"]]


def lstm(
    x: Float[Array, "*batch T in"],
    w_ih: Float[Array, "in 4*H"],
    w_hh: Float[Array, "H 4*H"],
    b: Float[Array, " 4*H"] | None = None,
    *,
    initial_state: State | None = None,
) -> tuple[Float[Array, "*batch T H"], State]:
    """Return `(every h, (h, c))`, from the state `(h, c)` or from zeros.

    `x w_ih + h w_hh + b` splits into `i, f, u, o`, as in PyTorch. Then `c ← σ(f)·c + σ(i)·tanh(u)`
    and `h ← σ(o)·tanh(c)`. The backward saves the operands, and each step's gates, c and h.
    """
    check = Checks("lstm")
    check.floats("x", x, "...batch T in")
    check.floats("w_hh", w_hh)
    check.sizes["4H"] = 4 * len(w_hh) if w_hh.ndim else 0
    check.shape("w_hh", w_hh, "H 4H")
    check.floats("w_ih", w_ih, "in 4H")
    check.floats("b", b, "4H")
    if initial_state is not None:
        is_pair = isinstance(initial_state, Sequence) and len(initial_state) == 2
        check.require(is_pair, "initial_state", "is not a pair", "to be (h, c)")
        for i, part in enumerate(initial_state):
            check.require(part is not None, f"initial_state[{i}]", "is None", "to be an array")
            check.floats(f"initial_state[{i}]", part, "...batch H")
    return _lstm(x, w_ih, w_hh, b, *(initial_state or (None, None)))


def _lstm_forward(
    x: Array, w_ih: Array, w_hh: Array, b: Array | None, h: Array | None, c: Array | None
) -> tuple[tuple[Array, State], tuple]:
    steps, recurrent = jnp.moveaxis(x, -2, 0), w_hh.astype(x.dtype)
    if h is None or c is None:
        h = c = vary_like(jnp.zeros((*x.shape[:-2], len(w_hh))), x)

    def step(state: State, from_input: Array) -> tuple[State, tuple]:
        h, c = state
        i, f, u, o = jnp.split(from_input + project(h, recurrent), 4, -1)
        gates = i, f, u, o = lax.logistic(i), lax.logistic(f), jnp.tanh(u), lax.logistic(o)
        new_c = f * c + i * u
        new_h = (o * jnp.tanh(new_c)).astype(x.dtype)
        return (new_h, new_c), (new_h, jnp.concatenate(gates, -1), c)

    first = h.astype(x.dtype), widen(c)
    (h, c), (every_h, gates, earlier_c) = lax.scan(step, first, project(steps, w_ih, b))
    result = jnp.moveaxis(every_h, 0, -2), (h, c.astype(x.dtype))
    earlier_h = jnp.concatenate([first[0][None], every_h])[:-1]
    return result, (steps, w_ih, w_hh, gates, earlier_h, earlier_c)


def _lstm_backward(saved: tuple, g: tuple[Array, State]) -> tuple[Array, ...]:
    steps, w_ih, w_hh, gates, earlier_h, earlier_c = saved
    every_g, (dh, dc) = g
    recurrent = w_hh.astype(steps.dtype).T

    def step(later: State, at_step: tuple[Array, ...]) -> tuple[State, Array]:
        (dh, dc), (g, gates, c) = later, at_step
        i, f, u, o = jnp.split(gates, 4, -1)
        squashed = jnp.tanh(f * c + i * u)
        dh += g
        dc += dh * o * (1 - squashed * squashed)
        di, df = dc * u * i * (1 - i), dc * c * f * (1 - f)
        du, do = dc * i * (1 - u * u), dh * squashed * o * (1 - o)
        dgates = jnp.concatenate([di, df, du, do], -1, steps.dtype)
        return (project(dgates, recurrent), dc * f), dgates

    at_steps = jnp.moveaxis(every_g, -2, 0), gates, earlier_c
    (dh, dc), dgates = lax.scan(step, (widen(dh), widen(dc)), at_steps, reverse=True)
    dsteps, dw_ih, db = linear_backward((steps, w_ih), dgates)
    dw_hh = linear_backward((earlier_h, w_hh), dgates)[1]
    return jnp.moveaxis(dsteps, 0, -2), dw_ih, dw_hh, db, dh, dc


_lstm = define_op(_lstm_forward, _lstm_backward)
