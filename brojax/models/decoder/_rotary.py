"""The frequencies of the rotary embedding, with the scalings that stretch its context."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from brojax.models._settings import Settings
from brojax.nn._attention import Rotary
from brojax.ops import _rotary


@dataclasses.dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # Radians a token, by pair.
    magnitude: float  # Scales the cosines and sines.
    context_length: int

    @classmethod
    def read(cls, settings: Settings, head_dim: int) -> Self:
        rope = rope_settings(settings)
        theta = rope.number("rope_theta", settings.number("rope_theta", 10000.0))
        if (newer := settings.section("rope_parameters")).number("rope_theta", theta) != theta:
            newer.refuse("rope_theta", "the same in rope_scaling, which replaces rope_parameters")
        key = "partial_rotary_factor"
        channels = int(head_dim * rope.number(key, settings.number(key, 1)))
        if channels % 2 or not 0 < channels <= head_dim or theta <= 1:
            raise ValueError(
                f"the config turns {channels} of {head_dim} channels with rope_theta {theta}, "
                "and brojax needs an even number of a head's channels and a rope_theta above 1"
            )
        frequencies = _rotary.frequencies(theta, channels)
        magnitude, length = 1.0, settings.size("max_position_embeddings")

        key = "rope_type" if "rope_type" in rope.values else "type"
        kind = rope.one_of(key, "default", "mrope", "linear", "llama3", "yarn")
        if kind in ("linear", "llama3", "yarn"):
            trained = rope.size("original_max_position_embeddings", length)
            factor = rope.number("factor", length / trained)
            if factor < 1:
                rope.refuse("factor", "at least 1")
            # Pairs that turn many times within the trained length keep their speed.
            kept = np.zeros_like(frequencies)
            if kind == "llama3":
                turns = frequencies * trained / math.tau
                ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
                kept = np.interp(turns, ends, (0, 1))
            if kind == "yarn":
                kept = _yarn_kept(rope, theta, channels, trained)
                magnitude = _yarn_magnitude(rope, factor)
            frequencies = frequencies * (kept + (1 - kept) / factor)
            if kind != "llama3":  # Llama 3.2's factor reaches twice as far as its context.
                length = max(length, int(factor * trained))
        return cls(tuple(frequencies.tolist()), magnitude, length)

    def tables(self, positions: Int[Array, "#B T #pairs"]) -> Rotary:
        angles = positions.astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return self.magnitude * jnp.cos(angles), self.magnitude * jnp.sin(angles)


def rope_settings(settings: Settings) -> Settings:
    old_spelling = settings.section("rope_scaling")
    return old_spelling if old_spelling.values else settings.section("rope_parameters")


def _yarn_kept(rope: Settings, theta: float, channels: int, trained: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return channels / 2 * math.log(trained / (math.tau * times), theta)

    fast = pair_that_turns(rope.number("beta_fast", 0) or 32)
    slow = pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, channels - 1)
    return 1 - np.clip((np.arange(channels // 2) - fast) / (slow - fast or 1e-3), 0, 1)


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    if not (above and below):
        above, below = 1, 0
    growth = 0.1 * math.log(factor)
    return rope.number("attention_factor", (1 + above * growth) / (1 + below * growth))
