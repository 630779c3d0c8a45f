"""Takes the place of `plgpu.kernel`: compiles a kernel for an absent card, and emulates that."""

import concurrent.futures
import functools

import jax
import numpy as np

from tests.compiler import compile_for_card
from tests.emulator.blocks import execute

# A thread of its own is free of the caller's mesh and trace, and compiles one kernel at a time.
_worker = concurrent.futures.ThreadPoolExecutor(1)


def emulated_kernel(body, **options):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    kernel = plgpu.kernel(body, **options)

    def call(*operands):
        """The emulator takes arrays alone, and returns a ref's new value after the outputs."""
        refs = {i: x for i, x in enumerate(operands) if isinstance(x, jax.Ref)}

        def on_arrays(*arrays):
            given = [jax.new_ref(x) if i in refs else x for i, x in enumerate(arrays)]
            return kernel(*given), [jax.freeze(given[i]) for i in refs]

        arrays = [x[...] if i in refs else x for i, x in enumerate(operands)]
        types = options["out_type"], [_outline(x) for x in refs.values()]
        outputs, values = emulated(on_arrays, types, options.get("kernel_name"), [*refs])(*arrays)
        for ref, value in zip(refs.values(), values, strict=True):
            ref[...] = value
        return outputs

    return call


def emulated(kernel, out_type, name, overwritten=()):
    """`kernel` is a function of arrays that is one launch and nothing else."""
    results, tree = jax.tree.flatten(jax.tree.map(_outline, out_type))
    compiled = functools.cache(functools.partial(listing, kernel))

    def launch(*arrays):
        launches.append(name)
        outputs = results[: len(results) - len(overwritten)]
        return execute(compiled(*map(_outline, arrays)), arrays, outputs, overwritten)

    def on_the_host(*arrays):
        return _worker.submit(launch, *map(np.asarray, arrays)).result()

    @jax.custom_batching.custom_vmap
    def call(*arrays):
        return jax.tree.unflatten(tree, jax.pure_callback(on_the_host, results, *arrays))

    @call.def_vmap
    def call_many(size, batched, *arrays):
        """vmap makes another kernel, with one more axis in its grid."""
        many = jax.vmap(kernel, tuple(0 if is_batched else None for is_batched in batched))
        stacked = jax.tree.map(lambda x: _outline(x).update(shape=(size, *x.shape)), out_type)
        outputs = emulated(many, stacked, name, overwritten)(*arrays)
        return outputs, jax.tree.map(lambda _: True, out_type)

    return call


launches = []  # The name of each kernel that has been executed.


def listing(kernel, *operands):
    """Its PTX and its host code."""
    return compile_for_card(kernel, *operands).listing


def _outline(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
