"""Traces for a card that is not there, with no CUDA installed. Its XLA path also runs on a CPU."""

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

H100 = "NVIDIA H100 80GB HBM3"


def mesh_of_cards(name=H100, multiprocessors=132, kind=AxisType.Auto, **axes):
    card = AbstractDevice(name, multiprocessors, "gpu")
    kinds = (kind,) * len(axes)
    return AbstractMesh(tuple(axes.values()), tuple(axes), kinds, abstract_device=card)


def tracing_for(name=H100, multiprocessors=132):
    """`with tracing_for():` makes one such card the target."""
    return jax.sharding.use_abstract_mesh(mesh_of_cards(name, multiprocessors))


def on_one_cpu():
    """The tests have two devices, and some of a CPU's forms are for one alone."""
    return jax.set_mesh(jax.make_mesh((1,), ("data",), (AxisType.Auto,)))
