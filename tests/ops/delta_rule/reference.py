"""Inputs, and the recurrence and its gradients token by token in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

NAMES = ("out", "state", "dq", "dk", "dv", "dlog_decay", "dbeta", "dinitial_state")


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30)


def inputs(length, *, batch=1, key_heads=1, heads=2, dk=16, dv=8, dtype=jnp.float32, decay=3.0):
    """Unit q and k, log decay in [-decay, 0], a state, and a cotangent for each result."""
    rng = np.random.default_rng(length)
    q, k = unit(rng.standard_normal((2, batch, length, key_heads, dk))).astype(dtype)
    v, dout = rng.standard_normal((2, batch, length, heads, dv)).astype(dtype)
    log_decay, beta = rng.random((2, batch, length, heads), np.float32)
    state, dstate = rng.standard_normal((2, batch, heads, dk, dv), np.float32)
    operands = {"q": q, "k": k, "v": v, "log_decay": -decay * log_decay, "beta": beta}
    return operands | {"state": state, "dout": dout, "dstate": dstate / 8}


def differentiate(op, **options):
    """A jitted function with the arguments and the results of `token_by_token`."""

    @jax.jit
    def run(q, k, v, log_decay, beta, state, dout, dstate, **arrays):
        def call(*operands):
            return op(*operands[:5], initial_state=operands[5], **arrays, **options)

        results, backward = jax.vjp(call, q, k, v, log_decay, beta, state)
        return dict(zip(NAMES, (*results, *backward((dout, dstate))), strict=True))

    return run


def token_by_token(q, k, v, log_decay, beta, state, dout, dstate, segment_ids=None, scale=None):
    operands = (q, k, v, log_decay, beta, state, dout, dstate)
    q, k, v, log_decay, beta, state, dout, dstate = (np.asarray(x, np.float64) for x in operands)
    batch, length, key_heads, width = q.shape
    group = v.shape[2] // key_heads
    scale = width**-0.5 if scale is None else scale
    q, k = np.repeat(q, group, 2), np.repeat(k, group, 2)
    decay = np.exp(log_decay)
    if segment_ids is not None:
        decay[:, 1:][np.diff(segment_ids) != 0] = 0

    out, past = np.zeros_like(v), []
    for t in range(length):
        decayed = decay[:, t, :, None, None] * state
        error = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], decayed)
        state = decayed + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        out[:, t] = scale * np.einsum("bhk,bhkv->bhv", q[:, t], state)
        past.append((decayed, error, state))

    dq, dk, dv, dlog_decay, dbeta = map(np.zeros_like, (q, k, v, decay, beta))
    for t, (decayed, error, after) in reversed(list(enumerate(past))):
        dq[:, t] = scale * np.einsum("bhkv,bhv->bhk", after, dout[:, t])
        dstate = dstate + scale * np.einsum("bhk,bhv->bhkv", q[:, t], dout[:, t])
        dwrite = np.einsum("bhk,bhkv->bhv", k[:, t], dstate)
        dbeta[:, t] = (dwrite * error).sum(-1)
        dv[:, t] = beta[:, t, :, None] * dwrite
        dk[:, t] = np.einsum("bh,bhkv,bhv->bhk", beta[:, t], dstate, error)
        dk[:, t] -= np.einsum("bhkv,bhv->bhk", decayed, dv[:, t])
        dstate = dstate - np.einsum("bhk,bhv->bhkv", k[:, t], dv[:, t])
        dlog_decay[:, t] = (dstate * decayed).sum((-2, -1))
        dstate = decay[:, t, :, None, None] * dstate

    dq, dk = (x.reshape(batch, length, key_heads, group, width).sum(3) for x in (dq, dk))
    return dict(zip(NAMES, (out, state, dq, dk, dv, dlog_decay, dbeta, dstate), strict=True))
