"""From a step's logits to its tokens."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from brojax.data._stops import generation_settings
from brojax.generation._noise import gumbel_row
from brojax.models._language_model import LanguageModel
from brojax.models._settings import Settings
from brojax.ops import _cpu
from brojax.ops._checks import Checks
from brojax.ops._sampling import draw, keep_top_k

IN_PROMPT, IN_REPLY = 1, 2  # What `seen` holds for a token that has occurred.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of `generate` that shape a draw."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0

    def __post_init__(self) -> None:
        check = Checks("generate")
        check.at_least("temperature", self.temperature, 0)
        check.at_least("top_k", self.top_k, 1)
        for name, value in ("top_p", self.top_p), ("min_p", self.min_p):
            check.require(0 <= value <= 1, name, f"is {value}", "to be in [0, 1]")
        check.positive("repetition_penalty", self.repetition_penalty)
        for name in "repetition_penalty", "presence_penalty":
            value = getattr(self, name)
            check.require(math.isfinite(value), name, f"is {value}", "to be finite")

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0


def sampling_settings(model: LanguageModel) -> dict[str, Any]:
    """What the checkpoint's generation_config.json says about sampling, as `generate` takes it."""
    stated = generation_settings(dict(model._origin.files))
    if stated.values.get("top_k") in (0, -1):  # How transformers and vLLM turn it off.
        stated = Settings({**stated.values, "top_k": None})
    settings = dataclasses.asdict(stated.fill(Sampling))
    if not stated.flag("do_sample"):
        return settings | {"temperature": 0.0}
    return settings | {"temperature": stated.number("temperature", 1.0)}


class Choice(NamedTuple):
    ids: Int[Array, "B 1"]
    log_probs: Float[Array, " B"]
    valid: Bool[Array, " B"]


@functools.partial(jax.jit, static_argnames="sampling")
def choose(
    sampling: Sampling,
    logits: Float[Array, "B V"],
    seen: Int[Array, "B V"] | None,
    key: PRNGKeyArray,
    steps: Int[Array, " B"] | Int[Array, ""],
    rows: Int[Array, " B"] | None,
) -> Choice:
    """Each slot's token. Without `rows`, all rows are here and in step."""
    logits = scores = logits.astype(jnp.float32)
    if seen is not None:
        penalty = sampling.repetition_penalty
        repeated = jnp.where(logits < 0, logits * penalty, logits / penalty)
        scores = jnp.where(seen > 0, repeated, logits)
        scores -= sampling.presence_penalty * (seen == IN_REPLY)

    def categorical(scores: Float[Array, "B V"]) -> Int[Array, " B"]:
        if rows is None:
            return jax.random.categorical(jax.random.fold_in(key, steps), scores)
        noise = jax.vmap(functools.partial(gumbel_row, key, scores.shape[1]))(steps, rows)
        return _cpu.stored(noise + scores).argmax(1)

    cuts: dict[str, Any] = {"top_p": sampling.top_p, "min_p": sampling.min_p}
    scores = keep_top_k(scores, sampling.top_k)
    ids = draw(categorical, scores, temperature=sampling.temperature, **cuts)[:, None]
    log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), ids, 1)[:, 0]
    valid = (logits < jnp.inf).all(axis=1)  # False for NaN too. float16 can overflow.
    return Choice(ids, log_probs, valid)
