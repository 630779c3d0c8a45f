"""Time the alternatives to each entry of the tile table on this card, and print the best."""

import argparse
import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from brojax import ops
from brojax.pallas._cards import acting_as, instructions
from brojax.pallas._stand_in import stand_in
from brojax.pallas._tile_table import TILES, Tile, tile_of, trying

TOLERANCE = 0.02  # On norm(difference) / norm(result), from the table's own tile.
ROUNDS, QUEUED = 5, 10
ON_KERNELS = {"implementation": "pallas"}


def attention(size, toy):
    q, kv = ((1, 300, n, size) if toy else (2, 4096, 4 * n, size) for n in (4, 1))
    return functools.partial(ops.attention, causal=True, **ON_KERNELS), (q, kv, kv)


def decoding(size, toy):
    rows, keys, heads = (1, 700, 1) if toy else (16, 8192, 4)

    def op(q, k, v):
        return ops.decode_attention(q, k, v, np.full(rows, keys), **ON_KERNELS)

    return op, ((rows, 1, 4 * heads, size), *[(rows, keys, heads, size)] * 2)


def delta_rule(_, toy):
    length, heads = (300, 2) if toy else (8192, 32)

    def op(q, k, v, decay, beta):
        gates = ops.delta_gates(decay, beta, jnp.full(heads, -2.0))
        return ops.gated_delta_rule(q, k / 16, v, *gates, **ON_KERNELS)[0]

    keys, values = ((1, length, n, 128) for n in (heads // 2, heads))
    return op, (keys, keys, values, values[:3], values[:3])


def experts(_, toy):
    """The first product of a Qwen3-Next layer, on float32 weights."""
    rows, count, depth, width = (600, 3, 600, 300) if toy else (81920, 512, 2048, 1024)
    sizes = np.random.default_rng(0).multinomial(rows, [1 / count] * count)

    def op(x, w):
        return ops.grouped_matmul(x, w.astype(jnp.float32), sizes, **ON_KERNELS)

    return op, ((rows, depth), (count, depth, width))


def loss(_, toy):
    rows, depth, words = (200, 600, 700) if toy else (2048, 2048, 151936)

    def op(x, w):
        return ops.linear_cross_entropy(x / 32, w, np.arange(rows), **ON_KERNELS)

    return op, ((rows, depth), (depth, words))


def tiles(sizes, slots, rows=(64,)):
    return [Tile(*tile) for tile in itertools.product(sizes, slots, rows)]


# For each kernel: its work, the gradients that only it computes, and the tiles to try.
KERNELS = {
    "attention_forward": (attention, (), tiles((64, 128), (2, 3))),
    "attention_dq": (attention, (0,), tiles((64, 128), (2, 3))),
    "attention_dkv": (attention, (1, 2), tiles((64, 128), (2, 3))),
    "attention_decode": (decoding, (), tiles((64, 128), (2, 3, 4))),
    "delta_rule_pass": (delta_rule, (2,), tiles((64,), (2, 3))),
    "grouped_product": (experts, (), tiles((64, 128), (3, 8))),
    "grouped_outer": (experts, (1,), tiles((64, 128), (3, 8))),
    "loss_logits": (loss, (), tiles((64, 128), (3, 8))),
}
# With `mma`, attention takes fewer keys in a step, and the forward may take more queries.
ON_MMA = dict.fromkeys(("attention_dq", "attention_dkv"), tiles((32, 64), (2, 3))) | {
    "attention_forward": tiles((32, 64), (2, 3), (64, 128)),
    "attention_decode": tiles((32, 64), (2, 3, 4)),
    "delta_rule_pass": [],
}


def measure(key, toy):
    """For each tile, the table's first: its seconds, or why it has none."""
    work, wanted, alternatives = KERNELS[key[0]]
    if not instructions().overlaps:
        alternatives = ON_MMA.get(key[0], alternatives)
    op, shapes = work(key[1], toy)
    operands = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]

    def results(*operands):
        out, backward = jax.vjp(op, *operands)
        return [out, *(backward(out)[i] for i in wanted)]

    way, card = stand_in.value, acting_as.value  # Another thread would not see them.

    def compiled(tile):
        with stand_in(way), acting_as(card), trying((key, tile)):
            return functools.partial(jax.jit(results).lower(*operands).compile(), *operands)

    with ThreadPoolExecutor() as pool:
        jobs = {x: pool.submit(compiled, x) for x in dict.fromkeys([tile_of(*key), *alternatives])}
    found, expected = {}, jobs[tile_of(*key)].result()()
    for tile, job in jobs.items():
        try:
            found[tile] = [] if all(map(agrees, job.result()(), expected)) else "wrong"
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if "exceeds available shared memory" not in str(error):
                raise
            found[tile] = "too large"
    times = {tile: x for tile, x in found.items() if not isinstance(x, str)}
    for _, tile in itertools.product(range(1 if toy else ROUNDS), times):
        times[tile].append(seconds(jobs[tile].result(), 1 if toy else QUEUED))
    return found | {tile: statistics.median(x) for tile, x in times.items()}


def agrees(actual, expected):
    actual, expected = (x.astype(jnp.float32).ravel() for x in (actual, expected))
    return jnp.linalg.norm(actual - expected) <= TOLERANCE * jnp.linalg.norm(expected)


def seconds(program, runs):
    start = time.perf_counter()
    for _ in range(runs):
        result = program()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / runs


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("filters", nargs="*", help="such as attention_dq/128; by default all")
    parser.add_argument("--toy", action="store_true", help="only check that every tile runs")
    options = parser.parse_args(arguments)
    table, filters = TILES[instructions()], options.filters or [""]
    keys = [key for key in table if any(x in f"{key[0]}/{key[1]}" for x in filters)]
    if not keys:
        parser.error(f"no kernel matches {options.filters}")
    print(f"# {jax.devices()[0].device_kind}. Each line can go into brojax/pallas/_tile_table.py.")
    is_sound = True
    for key in keys:
        found = measure(key, options.toy)
        times = {tile: x for tile, x in found.items() if not isinstance(x, str)}
        found |= {tile: f"{1e3 * x:.3f} ms" for tile, x in times.items()}
        tried = ", ".join(f"{'x'.join(map(str, tile))} {x}" for tile, x in found.items())
        best = min(times, key=times.get, default=table[key])
        print(f"{key}: Tile{tuple(best)},  # {tried}", flush=True)
        is_sound &= "wrong" not in found.values()
    return int(not is_sound)


if __name__ == "__main__":
    raise SystemExit(main())
