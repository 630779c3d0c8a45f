"""Attention written densely in float64 NumPy."""

import numpy as np


def wide(*arrays):
    return [None if x is None else np.asarray(x).astype(np.float64) for x in arrays]


def keys_behind(q, k, ends=None):
    """`[B, 1, T, S]`: how far behind each query each key is. The queries are just before `ends`."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    ends = np.broadcast_to(keys if ends is None else ends, batch)
    return (ends[:, None] - queries + np.arange(queries))[:, None, :, None] - np.arange(keys)


def visible_keys(
    q, k, *, causal=False, window=None, key_mask=None, segment_ids=None, ends=None, mask=True
):
    """`[B, #H, T, S]`."""
    behind = keys_behind(q, k, ends)
    visible = (behind >= 0) | (not causal)
    if window is not None:
        visible &= abs(behind) < window
    if key_mask is not None:
        visible &= key_mask[:, None, None] >= 0.5
    if segment_ids is not None:
        visible &= segment_ids[:, None, :, None] == segment_ids[:, None, None]
    return visible & mask


def softmax(scores, visible):
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def dense(g, q, k, v, bias=None, *, visible=True, scale=None, softcap=None, kept=1, plus_lse=False):
    """`(out, (dq, dk, dv, dbias))` for the cotangent g. dbias is left out without a bias.

    The weights are multiplied by `kept`. `plus_lse` adds each query's log-sum-exp to its output.
    """
    g, q, k, v, bias = wide(g, q, k, v, bias)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    key_shape, group = k.shape, q.shape[2] // k.shape[2]
    g, q, k, v = (x.swapaxes(1, 2) for x in (g, q, k.repeat(group, 2), v.repeat(group, 2)))
    scores, slope = scale * q @ k.mT, scale
    if softcap is not None:
        scores, slope = softcap * np.tanh(scores / softcap), scale / np.cosh(scores / softcap) ** 2
    scores = scores + (0 if bias is None else bias)
    weights, dweights = softmax(scores, visible), kept * (g @ v.mT)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
    out = (kept * weights) @ v
    if plus_lse:
        out += np.logaddexp.reduce(np.where(visible, scores, -np.inf), -1, keepdims=True)
        dscores += weights * g.sum(-1, keepdims=True)

    def per_key_head(x):
        return x.swapaxes(1, 2).reshape(*key_shape[:3], group, -1).sum(3)

    dq = ((dscores * slope) @ k).swapaxes(1, 2)
    grads = [dq, per_key_head((dscores * slope).mT @ q), per_key_head((kept * weights).mT @ g)]
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        grads.append(dscores.sum(tuple(i for i in range(4) if shape[i] == 1)).reshape(bias.shape))
    return out.swapaxes(1, 2), tuple(grads)


def attention(g, q, k, v, bias=None, *, scale=None, softcap=None, kept=1, **masks):
    visible = visible_keys(q, k, **masks)
    return dense(g, q, k, v, bias, visible=visible, scale=scale, softcap=softcap, kept=kept)


def general(g, q, k, v, sinks, roots, **masks):
    """`out + lse`. ALiBi, with slopes of `roots²`, is a dense bias, and a sink one more key."""
    sinks, roots = wide(sinks, roots)
    distances = abs(keys_behind(q, k, masks.get("ends")))
    one_more = [(0, 0)] * 3 + [(0, 1)]
    visible = np.pad(visible_keys(q, k, **masks), one_more, constant_values=True)
    bias = np.pad(-(roots[:, None, None] ** 2) * distances, one_more)
    bias[..., -1] = sinks[:, None]
    k, v = (np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in wide(k, v))
    out, (dq, dk, dv, dbias) = dense(g, q, k, v, bias, visible=visible, plus_lse=True)
    droots = -2 * roots * (dbias[..., :-1] * distances).sum((0, 2, 3))
    return out, (dq, dk[:, :-1], dv[:, :-1], dbias[..., -1].sum((0, 2)), droots)


def decode(*inputs, lengths, attention=attention, **options):
    return attention(*inputs, causal=True, ends=lengths, **options)


def varlen(g, q, k, v, *shared, cu_seqlens_q, cu_seqlens_k, attention=attention, **options):
    out, dq, dk, dv, *dshared = (np.zeros(x.shape) for x in (g, q, k, v, *shared))
    for n in range(len(cu_seqlens_q) - 1):
        rows, keys = slice(*cu_seqlens_q[n : n + 2]), slice(*cu_seqlens_k[n : n + 2])
        if q[rows].size and k[keys].size:
            alone = (g[None, rows], q[None, rows], k[None, keys], v[None, keys])
            out[rows], (dq[rows], dk[keys], dv[keys], *parts) = attention(
                *alone, *shared, **options
            )
            dshared = [total + part for total, part in zip(dshared, parts, strict=True)]
    return out, (dq, dk, dv, *dshared)


def rel_pos(g, q, k, v, rel_pos_h, rel_pos_w, **options):
    shape = q.shape
    y, x = np.indices(shape[1:3]).reshape(2, -1)
    offsets = [y[:, None] - y + shape[1] - 1, x[:, None] - x + shape[2] - 1]
    g, q, k, v = (a.reshape(shape[0], -1, *shape[3:]) for a in wide(g, q, k, v))
    tables = wide(rel_pos_h, rel_pos_w)
    pairs = tables[0][offsets[0]] + tables[1][offsets[1]]
    bias = np.einsum("bthd,tsd->bhts", q, pairs, optimize=True)
    out, (dq, dk, dv, dbias) = dense(g, q, k, v, bias, **options)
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
