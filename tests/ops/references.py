"""Float64 references that the XLA path's tests and the kernels' tests share."""

import numpy as np
from scipy.special import log_softmax


def loss_with_gradients(x, w, targets):
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    log_p = log_softmax(x @ w, axis=-1)
    one_hot = targets[..., None] == np.arange(w.shape[1])
    dlogits = np.exp(log_p) * one_hot.any(-1, keepdims=True) - one_hot
    dw = x.reshape(-1, len(w)).T @ dlogits.reshape(-1, w.shape[1])
    return -(log_p * one_hot).sum(), (dlogits @ w.T, dw)


def grouped_matmul_with_gradients(x, w, sizes, g):
    x, w, g = (np.asarray(a, np.float64) for a in (x, w, g))
    out, dx, dw = map(np.zeros_like, (g, x, w))
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        out[rows], dx[rows], dw[group] = (
            x[rows] @ w[group],
            g[rows] @ w[group].T,
            x[rows].T @ g[rows],
        )
    return out, (dx, dw)
