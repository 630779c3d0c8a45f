"""Attention written densely in float64 NumPy."""

import numpy as np


def wide(*arrays):
    return [None if x is None else np.asarray(x).astype(np.float64) for x in arrays]


def visible_keys(q, k, *, causal=False, window=None, key_mask=None, segment_ids=None, ends=None):
    """`[B, T, S]`. The queries are the tokens just before `ends`."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    ends = np.broadcast_to(keys if ends is None else ends, batch)
    behind = (ends[:, None] - queries + np.arange(queries))[..., None] - np.arange(keys)
    visible = (behind >= 0) | (not causal)
    if window is not None:
        visible &= abs(behind) < window
    if key_mask is not None:
        visible &= key_mask[:, None] >= 0.5
    if segment_ids is not None:
        visible &= segment_ids[..., None] == segment_ids[:, None]
    return visible


def softmax(scores, visible):
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def dense(g, q, k, v, bias=None, *, visible=True, scale=None, softcap=None):
    """`(out, (dq, dk, dv, dbias))` for the cotangent g. dbias is left out without a bias."""
    g, q, k, v, bias = wide(g, q, k, v, bias)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    key_shape, group = k.shape, q.shape[2] // k.shape[2]
    g, q, k, v = (x.swapaxes(1, 2) for x in (g, q, k.repeat(group, 2), v.repeat(group, 2)))
    scores, slope = scale * q @ k.mT, scale
    if softcap is not None:
        scores, slope = softcap * np.tanh(scores / softcap), scale / np.cosh(scores / softcap) ** 2
    visible = visible if visible is True else visible[:, None]
    weights = softmax(scores + (0 if bias is None else bias), visible)
    dweights = g @ v.mT
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))

    def per_key_head(x):
        return x.swapaxes(1, 2).reshape(*key_shape[:3], group, -1).sum(3)

    dq = ((dscores * slope) @ k).swapaxes(1, 2)
    grads = [dq, per_key_head((dscores * slope).mT @ q), per_key_head(weights.mT @ g)]
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        grads.append(dscores.sum(tuple(i for i in range(4) if shape[i] == 1)).reshape(bias.shape))
    return (weights @ v).swapaxes(1, 2), tuple(grads)


def attention(g, q, k, v, bias=None, *, scale=None, softcap=None, **masks):
    visible = visible_keys(q, k, **masks)
    return dense(g, q, k, v, bias, visible=visible, scale=scale, softcap=softcap)


def decode(g, q, k, v, *, lengths, **options):
    return attention(g, q, k, v, causal=True, ends=lengths, **options)


def varlen(g, q, k, v, *, cu_seqlens_q, cu_seqlens_k, **options):
    out, dq, dk, dv = (np.zeros(x.shape) for x in (q, q, k, v))
    for n in range(len(cu_seqlens_q) - 1):
        rows, keys = slice(*cu_seqlens_q[n : n + 2]), slice(*cu_seqlens_k[n : n + 2])
        if q[rows].size and k[keys].size:
            alone = (g[None, rows], q[None, rows], k[None, keys], v[None, keys])
            out[rows], (dq[rows], dk[keys], dv[keys]) = attention(*alone, **options)
    return out, (dq, dk, dv)


def rel_pos(g, q, k, v, rel_pos_h, rel_pos_w, *, scale=None):
    shape = q.shape
    y, x = np.indices(shape[1:3]).reshape(2, -1)
    offsets = [y[:, None] - y + shape[1] - 1, x[:, None] - x + shape[2] - 1]
    g, q, k, v = (a.reshape(shape[0], -1, *shape[3:]) for a in wide(g, q, k, v))
    tables = wide(rel_pos_h, rel_pos_w)
    pairs = tables[0][offsets[0]] + tables[1][offsets[1]]
    bias = np.einsum("bthd,tsd->bhts", q, pairs, optimize=True)
    out, (dq, dk, dv, dbias) = dense(g, q, k, v, bias, scale=scale)
    dq += np.einsum("bhts,tsd->bthd", dbias, pairs, optimize=True)
    dpairs = np.einsum("bhts,bthd->tsd", dbias, q, optimize=True)
    dtables = [np.stack([dpairs[o == i].sum(0) for i in range(o.max() + 1)]) for o in offsets]
    return out.reshape(shape), (*(grad.reshape(shape) for grad in (dq, dk, dv)), *dtables)


def numerical_gradients(function, operands, g, step=1e-6):
    """Central differences of `Σ g·function(*operands)`, one element at a time."""
    operands = wide(*operands)
    grads = [np.zeros_like(x) for x in operands]
    for x, grad in zip(operands, grads, strict=True):
        for index in np.ndindex(x.shape):
            for sign in (1, -1):
                x[index] += sign * step
                grad[index] += sign * (g * function(*operands)).sum() / (2 * step)
                x[index] -= sign * step
    return tuple(grads)
