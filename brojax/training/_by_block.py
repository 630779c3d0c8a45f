"""Runs a function of all the weights as a program for each block, so that like blocks share one.

XLA takes time for every weight in a program, and on a CPU it holds a copy of all that the program
updates. An optimiser may treat weights by their names, so it is traced whole and then cut up.
"""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

_BLOCK = re.compile(r".*?\.\d+\.")  # The start of a name, such as `model.layers.7.`.
_REST = ""  # All that is in no block, such as the embedding and the optimiser's count.


class Part(NamedTuple):
    """A program, and the leaves of the whole function's operands and results that are its own."""

    program: Any
    operands: list[int]
    results: list[int]


class ByBlock:
    """As `jax.jit(function, donate_argnums=donated)`, for operands that keep their shapes.

    A leaf belongs to the block that a key in its path names. Blocks may read the rest, but if a
    block's operand is read from outside it, as for a global norm, the function stays one program.
    """

    def __init__(self, function: Callable[..., Any], donated: Sequence[int] = ()) -> None:
        self._function, self._donated = function, donated
        self._plans: dict[Any, tuple[list[Part], Any]] = {}

    def __call__(self, *operands: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        if structure not in self._plans:
            self._plans[structure] = self.plan(*operands)
        parts, result_structure = self._plans[structure]
        results = [None] * result_structure.num_leaves
        for program, reads, writes in parts:
            for index, result in zip(writes, program(*(leaves[i] for i in reads)), strict=True):
                results[index] = result
        return jax.tree.unflatten(result_structure, results)

    def plan(self, *operands: Any) -> tuple[list[Part], Any]:
        """The parts in the order in which they run, and the structure of the result."""
        with jax.disable_jit():  # optax calls jitted functions of whole trees, which cannot be cut.
            whole, shapes = jax.make_jaxpr(self._function, return_shape=True)(*operands)
        paths = [path for path, _ in jax.tree.leaves_with_path(operands)]
        owners, writes = list(map(_block, paths)), collections.defaultdict(list)
        for index, (path, _) in enumerate(jax.tree.leaves_with_path(shapes)):
            writes[_block(path)].append(index)
        cut = _Cutter(whole)
        # The rest comes last, since it overwrites what the blocks read.
        pieces = {block: cut(writes[block]) for block in sorted(writes, reverse=True)}
        crosses = any(owners[i] not in (b, _REST) for b in pieces for i in pieces[b][1])
        if crosses or whole.effects:
            writes[_REST] = list(range(len(whole.out_avals)))
            pieces, owners = {_REST: (whole, list(range(len(paths))))}, [_REST] * len(paths)

        programs: dict[Any, Any] = {}
        parts = []
        for block, (piece, reads) in pieces.items():
            spent = (owners[i] == block and paths[i][0].idx in self._donated for i in reads)
            donated = tuple(position for position, is_spent in enumerate(spent) if is_spent)
            if (form := (_form(piece), donated)) not in programs:
                run = functools.partial(jaxpr_as_fun(piece))
                programs[form] = jax.jit(run, donate_argnums=donated, keep_unused=True)
            parts.append(Part(programs[form], reads, writes[block]))
        return parts, jax.tree.structure(shapes)


def in_blocks(named: dict[str, Any]) -> list[list[Any]]:
    """The values of each block, and those of the rest."""
    blocks = collections.defaultdict(list)
    for name in sorted(named):
        blocks[_block([jax.tree_util.DictKey(name)])].append(named[name])
    return list(blocks.values())


class _Cutter:
    """Gives the equations that lead to some of a jaxpr's results, and the operands they read."""

    def __init__(self, whole: ClosedJaxpr) -> None:
        self.whole, jaxpr = whole, whole.jaxpr
        self.makers = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self.operands = {var: i for i, var in enumerate(jaxpr.invars)}

    def __call__(self, results: list[int]) -> tuple[ClosedJaxpr, list[int]]:
        jaxpr, steps, reads = self.whole.jaxpr, set(), set()
        outvars = [jaxpr.outvars[i] for i in results]
        pending = list(outvars)
        while pending:
            if isinstance(var := pending.pop(), Literal):
                continue
            if var in self.operands:
                reads.add(self.operands[var])
            elif var in self.makers and self.makers[var] not in steps:
                steps.add(self.makers[var])
                pending += jaxpr.eqns[self.makers[var]].invars
        piece = jaxpr.replace(
            invars=[jaxpr.invars[i] for i in sorted(reads)],
            outvars=outvars,
            eqns=[jaxpr.eqns[i] for i in sorted(steps)],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        return ClosedJaxpr(piece, self.whole.consts), sorted(reads)


def _block(path: Sequence[Any]) -> str:
    names = (str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey))
    return next((found[0] for found in map(_BLOCK.match, names) if found), _REST)


def _form(piece: ClosedJaxpr) -> Any:
    """Equal for pieces of one jaxpr that differ only in their variables."""
    jaxpr = piece.jaxpr
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def names(atoms: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            (_bytes(x.val) if isinstance(x, Literal) else numbers[x], x.aval) for x in atoms
        )

    steps = ((e.primitive, names(e.invars), tuple(e.params.items()), e.ctx) for e in jaxpr.eqns)
    return tuple(steps), names(jaxpr.invars), names(jaxpr.outvars)


def _bytes(value: Any) -> bytes:
    return np.asarray(value).tobytes()
