"""Chooses between an op's Pallas kernel and its XLA path."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar, get_args

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from brojax import _compat
from brojax.ops._checks import Checks
from brojax.pallas._stand_in import stand_in
from brojax.sharding import vary_like

Implementation = Literal["pallas", "xla"]
Result = TypeVar("Result")

_NAMES = (*get_args(Implementation), None)
_preference = jax.make_user_context(default_value=None)


def use_implementation(name: Implementation | None) -> AbstractContextManager[None]:
    """Prefer `"pallas"` or `"xla"` in every op that is traced inside the `with` block.

    A call that Pallas cannot serve runs on XLA. An op's own `implementation` argument wins over
    this preference, and raises where it cannot be met.
    """
    Checks("use_implementation").one_of("name", name, _NAMES)
    return _preference(name)


def verified_implementation() -> Implementation:
    """`"pallas"` if every kernel has passed its check on this machine's card, and else `"xla"`.

    Ops obey that check by themselves, each when it is first traced. This makes it now, for all.
    """
    from brojax.ops._self_check._trials import TRIALS

    return "pallas" if has_a_card() and not any([*map(_fault, TRIALS)]) else "xla"


@dataclasses.dataclass(frozen=True)
class Choice:
    """A settled choice. Pass it to a `custom_vjp` as an option: its backward is traced later."""

    op: str
    pallas: bool
    required: bool = False
    stand_in: Callable[..., Any] | None = None

    def run(
        self, *operands: Any, pallas: Callable[..., Result], xla: Callable[..., Result]
    ) -> Result:
        """Call one of two functions whose results have the same shapes and dtypes."""
        if not self.pallas:
            return xla(*operands)

        def on_a_gpu(*operands: Any) -> Result:
            # Inside `shard_map`, a kernel's results do not say which axes they vary over.
            return vary_like(pallas(*operands), operands)

        def without_a_gpu(*operands: Any) -> Result:
            result = xla(*operands)
            if not self.required:
                return result
            return jax.tree.map(lambda x: _refuse.bind(x, op=self.op), result)

        with stand_in(self.stand_in):
            if self.stand_in:
                return on_a_gpu(*operands)
            # The platform is known only when lowering, which may be for CUDA on any machine.
            return lax.platform_dependent(*operands, cuda=on_a_gpu, default=without_a_gpu)


def choose(
    op: str, family: str, requested: Implementation | None, obstacle: Callable[[], str | None]
) -> Choice:
    """Settle one call. `obstacle()` says why the family's kernels cannot serve it, or is None."""
    Checks(op).one_of("implementation", requested, _NAMES)
    if (requested or _preference.value or ("pallas" if has_a_card() else "xla")) == "xla":
        return Choice(op, pallas=False)
    reason = machine_obstacle() or obstacle()
    # With no card here, the program is compiled for one elsewhere, and nothing can be checked.
    fault = _fault(family) if has_a_card() and not reason else None
    if fault and (fault.conclusive or not requested):
        reason = f"is switched off: {fault.reason}"
    if reason and requested:
        raise NotImplementedError(f"{op}: the Pallas kernel {reason}")
    return Choice(op, not reason, required=bool(requested), stand_in=stand_in.value)


def has_a_card() -> bool:
    """Whether this machine computes on a card that the kernels are written for."""
    return jax.local_devices()[0].platform == "gpu" and not machine_obstacle()


def _fault(family: str) -> Any:
    from brojax.ops._self_check._verdict import fault  # Its trials import every op.

    return fault(family)


def machine_obstacle() -> str | None:
    """Why no kernel can serve here. Having no GPU is no reason: the target may be elsewhere."""
    if not _compat.HAS_PALLAS:
        return f"needs JAX {_compat.PALLAS_JAX_VERSION} or later, and this is {jax.__version__}"
    device = jax.local_devices()[0]
    if device.platform == "gpu" and getattr(device, "compute_capability", None) != "9.0":
        return f"needs a Hopper GPU (H100 or H200), and this is {device.device_kind}"
    return None


def _raise_when_lowered(context: Any, x: Any, *, op: str) -> Any:
    platform = ", ".join(context.module_context.platforms)
    raise NotImplementedError(f"{op}: the Pallas kernel needs a Hopper GPU, and this is {platform}")


_refuse = Primitive("needs_a_hopper_gpu")
_refuse.def_impl(lambda x, *, op: jax.jit(lambda x: _refuse.bind(x, op=op))(x))
_refuse.def_abstract_eval(lambda x, *, op: x)
mlir.register_lowering(_refuse, _raise_when_lowered)
batching.defvectorized(_refuse)
