"""What this machine can do at best: a matrix product that fits the cache, and a read of memory."""

import numpy as np

from benchmarks.harness import Case, Contender, jitted


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def jax_product(rows, size):
    import jax.numpy as jnp

    return jitted(jnp.matmul, uniform(rows, size), uniform(size, size))


def torch_product(rows, size):
    import torch

    a, b = torch.from_numpy(uniform(rows, size)), torch.from_numpy(uniform(size, size))
    return lambda: [a @ b]


def jax_sums(size):
    return jitted(lambda x: x.sum(1), uniform(size, size))


def torch_sums(size):
    import torch

    x = torch.from_numpy(uniform(size, size))
    return lambda: [x.sum(1)]


CASES = [
    Case(
        "floor/matmul",
        [Contender("jax", jax_product), Contender("torch", torch_product, peer=True)],
        size={"rows": 512, "size": 768},
        toy={"rows": 64, "size": 64},
        flops=lambda rows, size: 2 * rows * size**2,
    ),
    Case(
        "floor/memory",
        [Contender("jax", jax_sums), Contender("torch", torch_sums, peer=True)],
        size={"size": 12_000},
        toy={"size": 64},
        bytes_moved=lambda size: 4 * size**2,
    ),
]
