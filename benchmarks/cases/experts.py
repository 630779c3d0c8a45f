"""An expert layer, forward and backward: its cost should follow `top_k`, not `num_experts`."""

import functools

from benchmarks.harness import Case, Contender, jitted, variant
from benchmarks.operations import normals
from benchmarks.published import repeating_noise


def with_gradients(build, tokens, width, dtype):
    import jax
    from flax import nnx

    def run(layer, x, g):
        y, backward = jax.vjp(lambda layer, x: layer(x), layer, x)
        return y, backward(g)

    shapes = nnx.eval_shape(lambda: build(param_dtype=dtype, rngs=nnx.Rngs(0)))
    layer = jax.tree.map_with_path(
        lambda path, w: repeating_noise(str(path), w.shape, 0.035, dtype=dtype), shapes
    )
    return jitted(run, layer, *normals((2, tokens, width))[0].astype(dtype))


def experts(tokens, width, hidden, top_k, few, dtype, *, times):
    from brojax import nn

    sizes = {"num_experts": times * few, "top_k": top_k}
    build = functools.partial(nn.MixtureOfExperts, width, hidden, **sizes)
    return with_gradients(build, tokens, width, dtype)


def dense(tokens, width, hidden, top_k, few, dtype):
    from brojax import nn

    build = functools.partial(nn.GatedMLP, width, top_k * hidden)
    return with_gradients(build, tokens, width, dtype)


def case(name, platform, **size):
    contenders = [
        Contender(
            f"{size['few'] * n} experts", functools.partial(experts, times=n), compared=n == 1
        )
        for n in (1, 8)
    ]
    return Case(
        name,
        [*contenders, variant("dense MLP of equal arithmetic", dense)],
        size=size,
        toy={"tokens": 64, "width": 16, "hidden": 16},
        platform=platform,
        flops=lambda tokens, width, hidden, top_k, **_: 18 * tokens * top_k * width * hidden,
    )


CASES = [
    case("experts/cpu", "cpu", tokens=4096, width=256, hidden=256, top_k=2, few=8, dtype="float32"),
    # With 512 experts this is a layer of Qwen3-Next-80B.
    case(
        "experts/gpu",
        "gpu",
        tokens=8192,
        width=2048,
        hidden=512,
        top_k=10,
        few=64,
        dtype="bfloat16",
    ),
]
