"""Traces for a card that is not there, with no CUDA installed. Its XLA path also runs on a CPU."""

import os

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from brojax._catalogue import CATALOGUE
from brojax._target import absent_card, attached_cards
from brojax.pallas._cards import GENERATIONS, MMA, acting_as

H100 = "NVIDIA H100 80GB HBM3"


def under_test():
    """The absent card that this process compiles for, and emulates. A process can have only one."""
    return CATALOGUE[os.environ.get("BROJAX_TEST_CARD", "H100")]


def with_its_kernels():
    """Whichever card the block traces for, it gets the kernels of the card under test."""
    name = under_test().name
    return acting_as(name if absent_card(name).generation in MMA.generations else None)


def with_mma_kernels():
    """As `with_its_kernels`, but an H100 gets an A100's."""
    return acting_as("A100") if under_test().name == H100 else with_its_kernels()


def mesh_of_cards(name=None, multiprocessors=132, kind=AxisType.Auto, **axes):
    """By default of this machine's card, if it has one with kernels, and else of H100s."""
    name = name or next((x.name for x in attached_cards() if x.generation in GENERATIONS), H100)
    card = AbstractDevice(name, multiprocessors, "gpu")
    kinds = (kind,) * len(axes)
    return AbstractMesh(tuple(axes.values()), tuple(axes), kinds, abstract_device=card)


def tracing_for(name=None, multiprocessors=132):
    """`with tracing_for():` makes one such card the target."""
    return jax.sharding.use_abstract_mesh(mesh_of_cards(name, multiprocessors))


def on_one_cpu():
    """The tests have two devices, and some of a CPU's forms are for one alone."""
    return jax.set_mesh(jax.make_mesh((1,), ("data",), (AxisType.Auto,)))
