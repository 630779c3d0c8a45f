"""The cards that kernels are written for, and the instructions that each gets."""

import os
from typing import NamedTuple

import jax

from brojax._target import Card, absent_card, attached_cards, target


class InstructionSet(NamedTuple):
    name: str  # Also that of its folder.
    generations: tuple[int, ...]
    overlaps: bool  # Its products run in the background, and a warpgroup of its own loads tiles.


WGMMA = InstructionSet("wgmma", (90,), overlaps=True)
MMA = InstructionSet("mma", (80, 86, 89, 100, 120), overlaps=False)
GENERATIONS = sorted(WGMMA.generations + MMA.generations)
CARDS_IN_WORDS = f"an NVIDIA GPU of generation {', '.join(f'sm_{n}' for n in GENERATIONS)}"

H100 = Card("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024)

# Names a card, such as A100, whose kernels are to run on this one. That is how an H100 tests them.
ACT_AS = "BROJAX_KERNELS_FOR"
acting_as = jax.make_user_context(default_value=os.environ.get(ACT_AS))


def real_card() -> Card:
    """The card that a kernel traced here runs on.

    A program that is traced for a CPU may still be lowered for CUDA. It is then for this machine's
    card or, as Mosaic assumes too, for an H100.
    """
    return target().card or next(iter(attached_cards()), H100)


def kernel_card() -> Card:
    """The card that decides a kernel's instructions and tiles."""
    card = real_card()
    if not acting_as.value or card.generation not in GENERATIONS:
        return card
    other, setting = absent_card(acting_as.value.upper()), f"{ACT_AS} is {acting_as.value!r}"
    if other.generation not in MMA.generations:
        raise ValueError(f"{setting}; it needs to name a card on `mma`, such as A100 or RTX4090")
    if other.shared_memory > card.shared_memory:
        raise ValueError(f"{setting}, whose kernels need more shared memory than {card.name} has")
    return card._replace(generation=other.generation, shared_memory=other.shared_memory)


def instructions() -> InstructionSet:
    return WGMMA if kernel_card().generation in WGMMA.generations else MMA
