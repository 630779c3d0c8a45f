"""What a kernel's jaxpr tells: its grid, and what its loops do."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params


class Structure(NamedTuple):
    blocks: int
    warpgroups: int
    loops_without_a_product: int  # Of those that do arithmetic on tiles.
    # For each loop that waits for TMA's loads, whether any can be in flight during its products.
    overlapped: list[bool]


def structures(jaxpr):
    """Each kernel of a program, by name."""
    found = {}
    for eqn, _ in _walk(jaxpr):
        if eqn.primitive.name == "mpmd_map":
            (mesh,), (body,) = eqn.params["meshes"], eqn.params["jaxprs"]
            size = math.prod(mesh.grid), mesh.num_threads or 1
            found[mesh.kernel_name] = Structure(*size, *_read_loops(list(_walk(body))))
    return found


def _read_loops(steps):
    loads = {operands[2] for eqn, operands in steps if eqn.primitive.name == "copy_gmem_to_smem"}
    without_a_product, overlapped = 0, []
    for loop, operands in steps:
        if loop.primitive.name not in ("while", "scan"):
            continue
        inside = list(_inside(loop, operands))
        products = [i for i, (eqn, _) in enumerate(inside) if "mma" in eqn.primitive.name]
        without_a_product += not products and any(_makes_a_tile(eqn) for eqn, _ in inside)
        waits = {
            i: operands[0]
            for i, (eqn, operands) in enumerate(inside)
            if eqn.primitive.name == "barrier_wait" and operands[0] in loads
        }
        if waits:
            has_other_slots = any(barrier.aval.size > 1 for barrier in waits.values())
            staggered = any(min(waits) < i < max(waits) for i in products)
            overlapped.append(has_other_slots or staggered)
    return without_a_product, overlapped


def _makes_a_tile(eqn):
    arrays = [var.aval for var in eqn.outvars if isinstance(var.aval, jax.core.ShapedArray)]
    return any(x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.floating) for x in arrays)


def _walk(jaxpr, outer=()):
    """Every equation in program order, with its operands named as in the outermost jaxpr."""
    outer = dict(outer)
    for eqn in jaxpr.eqns:
        operands = [outer.get(x, x) if isinstance(x, Var) else None for x in eqn.invars]
        yield eqn, operands
        yield from _inside(eqn, operands)


def _inside(eqn, operands):
    for jaxpr in jaxprs_in_params(eqn.params):
        # A loop or a branch takes the last of the operands. `run_scoped` takes them as constants.
        taken = jaxpr.constvars or jaxpr.invars
        yield from _walk(jaxpr, zip(reversed(taken), reversed(operands), strict=False))
