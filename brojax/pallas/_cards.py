"""The cards that kernels are written for."""

from collections.abc import Sequence
from typing import NamedTuple

from brojax._target import Card, attached_cards, target


class InstructionSet(NamedTuple):
    generations: tuple[int, ...]
    cards: str  # As a message names them.


WGMMA = InstructionSet((90,), "a Hopper GPU (H100 or H200)")
INSTRUCTION_SETS = (WGMMA,)

H100 = Card("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024)


def cards_in_words(offered: Sequence[InstructionSet] = INSTRUCTION_SETS) -> str:
    return " or ".join(dict.fromkeys(each.cards for each in offered))


def kernel_card() -> Card:
    """The card that a kernel traced here is for.

    A program that is traced for a CPU may still be lowered for CUDA. It is then for this machine's
    card or, as Mosaic assumes too, for an H100.
    """
    return target().card or next(iter(attached_cards()), H100)
