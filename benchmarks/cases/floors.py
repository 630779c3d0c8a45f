"""What this machine can do at best: one large matrix product, and one pass over memory."""

import numpy as np

from benchmarks.harness import Case, Contender, jitted


def operands(rows, size):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, size), np.float32) for n in (rows, size)]


def jax_product(rows, size):
    import jax.numpy as jnp

    return jitted(jnp.inner, *operands(rows, size))


def torch_product(rows, size):
    import torch

    a, b = map(torch.from_numpy, operands(rows, size))
    return lambda: [a @ b.T]


CONTENDERS = [Contender("jax", jax_product), Contender("torch", torch_product, peer=True)]
CASES = [
    Case(
        "floor/matmul",
        CONTENDERS,
        size={"rows": 2048, "size": 2048},
        toy={"rows": 64, "size": 64},
        flops=lambda rows, size: 2 * rows * size**2,
    ),
    Case(
        "floor/memory",
        CONTENDERS,
        size={"rows": 1, "size": 8192},
        toy={"size": 64},
        bytes_moved=lambda rows, size: 4 * size**2,
    ),
]
