"""Edits of a kernel's listing, to plant a fault in it."""

import re


def edit(pattern, replacement, *places):
    """A mutation of the matches at these places in the listing, or else of all."""

    def mutate(text):
        matches = list(re.finditer(pattern, text))
        for match in reversed([matches[place] for place in places] or matches):
            text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
        return text

    return mutate


def drop(opcode, *places):
    return edit(rf"(@%p\d+ )?{opcode}[^;]*;", "", *places)


def after(opcode, added, place):
    return edit(rf"{opcode}[^;]*;", rf"\g<0> {added};", place)
