"""The decode loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from brojax import ops
from brojax.checkpoint._companions import TOKENIZERS
from brojax.data import _stops, load_processor
from brojax.data._tokenizer_files import as_folder
from brojax.models._language_model import Cache, LanguageModel
from brojax.ops._checks import Checks
from brojax.ops._sampling import keep_top_k

__all__ = ["generate"]

_SHORTEST_CACHE = 1024  # Caches are a power of two long, so that few sizes are ever compiled.


def generate(
    model: LanguageModel,
    batch: Mapping[str, Any],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    key: PRNGKeyArray | None = None,
    stop_ids: int | Sequence[int] | None = None,
    callback: Callable[[Int[np.ndarray, " B"]], object] | None = None,
) -> Int[Array, "B max_new_tokens"]:
    """Continue each prompt, and return the new ids. After a stop id, a row holds the pad id.

    Args:
        batch: what `model.prepare` returns. Prompts may be padded on either side.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn with `key`.
        top_k, top_p: as in transformers: keep the `top_k` likeliest tokens, renormalise, and
            keep the fewest whose probability reaches `top_p`.
        stop_ids: by default the checkpoint's end-of-text ids, and the token with which its chat
            template ends a turn. With `()` nothing stops a row.
        callback: called with each step's ids as soon as they are known, for streaming.
    """
    batch = {name: np.asarray(array) for name, array in batch.items() if name != "labels"}
    _check(model, batch, max_new_tokens, temperature, top_k, top_p, key)
    stops = _default_stop_ids(model) if stop_ids is None else _as_ids(stop_ids)
    pad_id = _pad_id(model, stops if stop_ids is None else [])
    key = jax.random.key(0) if key is None else key

    def choose(logits: Array, step: int) -> tuple[Array, Array]:
        return _choose(logits, key, step, temperature=temperature, top_k=top_k, top_p=top_p)

    new_ids = np.full((len(batch["input_ids"]), max_new_tokens), pad_id, np.int32)
    running = np.ones(len(new_ids), bool)
    for step, (ids, valid) in enumerate(_decode(model, batch, max_new_tokens, choose)):
        if not np.asarray(valid)[running].all():
            raise FloatingPointError(
                f"generate: the logits of new token {step + 1} hold NaN or infinity"
            )
        new_ids[running, step] = np.asarray(ids)[running, 0]
        if callback is not None:
            callback(new_ids[:, step].copy())
        running &= ~np.isin(new_ids[:, step], stops)
        if not running.any():
            break
    return jax.device_put(new_ids)


def _decode(
    model: LanguageModel,
    batch: dict[str, np.ndarray],
    steps: int,
    choose: Callable[[Array, int], tuple[Array, Array]],
) -> Iterator[tuple[Array, Array]]:
    """Yield what `choose` makes of each step's logits."""
    pieces = list(model._prompt_pieces(batch))
    rows, length = batch["input_ids"].shape
    needed = max(sum(piece["input_ids"].shape[1] for piece in pieces), length + steps)
    cache = model.init_cache(rows, max(1 << (needed - 1).bit_length(), _SHORTEST_CACHE))
    # Flattening a module takes longer than a small model's step, so do it once.
    weights, structure = jax.tree.flatten(model)

    logits = None
    for piece in pieces:
        latest, cache = _extend(structure, weights, cache, piece)
        reached = piece["attention_mask"].any(axis=1, keepdims=True)
        logits = jnp.where(reached, latest, latest if logits is None else logits)
    assert logits is not None
    for step in range(steps):
        ids, valid = choose(logits, step)
        if step == 0:  # The first token does not wait for the next step to compile.
            yield ids, valid
        if step + 1 < steps:  # Start the next step before the host waits for this one.
            logits, cache = _extend(structure, weights, cache, {"input_ids": ids})
        if step > 0:
            yield ids, valid


# A decoder reads only one of its layers' counts, and jit would not reuse the others' buffers.
@functools.partial(jax.jit, static_argnames="structure", donate_argnames="cache", keep_unused=True)
def _extend(
    structure: Any, weights: list[Array], cache: Cache, inputs: dict[str, Any]
) -> tuple[Float[Array, "B V"], Cache]:
    logits, cache = jax.tree.unflatten(structure, weights).extend(cache, **inputs, last_only=True)
    return logits[:, 0], cache


@functools.partial(jax.jit, static_argnames=("temperature", "top_k", "top_p"))
def _choose(
    logits: Float[Array, "B V"],
    key: PRNGKeyArray,
    step: int,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> tuple[Int[Array, "B 1"], Bool[Array, " B"]]:
    valid = (logits < jnp.inf).all(axis=1)  # False for NaN too. float16 can overflow.
    logits = keep_top_k(logits, top_k)
    key = jax.random.fold_in(key, step)
    return ops.sample_logits(key, logits, temperature=temperature, top_p=top_p)[:, None], valid


def _as_ids(stop_ids: int | Sequence[int]) -> list[int]:
    """NumPy would match a set, a text or None with no id, and so never stop."""
    ids = np.ravel(list(stop_ids) if isinstance(stop_ids, Set) else stop_ids)
    holds = ids.size == 0 or np.issubdtype(ids.dtype, np.integer)
    Checks("generate").require(holds, "stop_ids", f"is {stop_ids!r}", "integer token ids")
    return ids.tolist()


def _default_stop_ids(model: LanguageModel) -> list[int]:
    origin = model._origin
    ends = origin.processor._stop_ids() if origin.processor else _ends_in(origin.files)
    return _stops.stop_ids(dict(origin.files), model.config, ends)


@functools.lru_cache(maxsize=4)
def _ends_in(files: tuple[tuple[str, bytes], ...]) -> list[int]:
    """The tokens that end the turns and the texts of a checkpoint's own tokenizer."""
    if TOKENIZERS & dict(files).keys():
        # Ids may come from anywhere, so a tokenizer that cannot be read stops no one.
        with as_folder(dict(files)) as folder, contextlib.suppress(ValueError):
            return load_processor(folder)._stop_ids()
    return []


def _pad_id(model: LanguageModel, stops: Sequence[int]) -> int:
    """Where none is named, a stop id, which decoding leaves out."""
    files, config = dict(model._origin.files), model.config
    named = _stops.generation_settings(files).integer("pad_token_id", config.pad_token_id)
    ids = (named, *_stops.stop_ids(files, config, stops), 0)
    return next(i for i in ids if i is not None and i >= 0)


def _check(
    model: LanguageModel,
    batch: dict[str, np.ndarray],
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    key: PRNGKeyArray | None,
) -> None:
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"generate takes a language model, and got a {type(model).__name__}, which has no head "
            "that predicts tokens"
        )
    check = Checks("generate")
    check.at_least("max_new_tokens", max_new_tokens, 0)
    check.at_least("temperature", temperature, 0)
    check.at_least("top_k", top_k, 1)
    check.require(0 <= top_p <= 1, "top_p", f"is {top_p}", "to be in [0, 1]")
    needs = "to be a jax.random.key when temperature is above 0"
    check.require(key is not None or temperature == 0, "key", "is None", needs)
    check.require("input_ids" in batch, "batch", "has no input_ids", "to come from model.prepare")
    check.require("segment_ids" not in batch, "batch", "is packed", "one prompt in each row")
    check.shape("input_ids", batch["input_ids"], "B T")

    lengths = batch.get("attention_mask", np.ones_like(batch["input_ids"])).sum(axis=1)
    check.require(lengths.min(), "batch", "has an empty prompt", "a token in every row")
    longest, context = int(lengths.max()), model.config.context_length
    if longest + max_new_tokens > context:
        raise ValueError(
            f"generate: a prompt of {longest} tokens and {max_new_tokens} new ones exceed the "
            f"model's context of {context} tokens"
        )
