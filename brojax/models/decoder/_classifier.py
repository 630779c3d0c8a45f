"""A head that scores a whole sequence, as transformers' `...ForSequenceClassification` does."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from brojax import nn
from brojax.models._settings import Settings
from brojax.models.decoder._config import DecoderConfig
from brojax.models.decoder._model import DecoderModel
from brojax.ops._checks import Checks, as_mask
from brojax.ops._losses import IGNORED

SINGLE, MULTIPLE = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"


class SequenceClassifier(DecoderModel):
    """Scores each row at its last real token. Pass what `prepare` returns to a call or `loss`."""

    def __init__(self, config: DecoderConfig, **options: Any) -> None:
        super().__init__(config, **options)
        sizes = config.hidden_size, config.num_labels
        self.score = nn.Linear(*sizes, use_bias=False, kernel_init=config.weight_init, **options)

    def prepare(self, *, pad_to: int | None = None, **arrays: Any) -> dict[str, np.ndarray]:
        """Check a tokenizer's arrays on the host, and pad them on the right if asked.

        `labels` are a class for each row, [B], or a number for each class, [B, num_labels].
        """
        labels = arrays.pop("labels", None)
        _refuse_packing(arrays)
        batch = super().prepare(pad_to=pad_to, **arrays)
        if labels is None:
            return batch
        labels, classes, check = np.asarray(labels), self.config.num_labels, Checks("prepare")
        check.require(labels.dtype.kind in "biuf", "labels", f"is {labels.dtype}", "numbers")
        problem, labels = self._problem(check, labels, len(batch["input_ids"]))
        if problem == SINGLE:
            needs = f"{IGNORED} or classes in [0, {classes})"
            check.values("labels", labels, lambda y: np.isin(y, [IGNORED, *range(classes)]), needs)
        elif problem == MULTIPLE:
            check.values("labels", labels, lambda y: (y >= 0) & (y <= 1), "numbers from 0 to 1")
        else:
            largest = np.finfo(np.float32).max
            check.values("labels", labels, lambda y: abs(y) <= largest, "finite numbers")
        return batch | {"labels": labels.astype(np.int32 if problem == SINGLE else np.float32)}

    def __call__(self, input_ids: Int[Array, "B T"], **batch: Any) -> Float[Array, "B labels"]:
        """The logits. `labels` play no part in them."""
        _refuse_packing(batch)
        x, mask = self.hidden_states(input_ids, **batch), as_mask(batch.get("attention_mask"))
        real = jnp.ones(input_ids.shape, bool) if mask is None else mask
        if self.config.pad_token_id is not None:  # Also where it ends the text, as it was trained.
            real &= input_ids != self.config.pad_token_id
        slots = jnp.arange(input_ids.shape[1])[None]
        is_last = slots == jnp.where(real, slots, 0).max(1, keepdims=True)
        return self.score(jnp.where(is_last[..., None], x, 0).sum(1))

    def loss(self, input_ids: Int[Array, "B T"], *, labels: Array, **batch: Any) -> Array:
        """The mean cross-entropy, binary cross-entropy or squared error, by `problem_type`."""
        total, count = self.loss_terms(input_ids, labels=labels, **batch)
        return total / jnp.maximum(count, 1)

    def loss_terms(
        self, input_ids: Int[Array, "B T"], *, labels: Array, **batch: Any
    ) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """The sum of the rows' losses, and the number of rows that have a label."""
        problem, labels = self._problem(Checks("loss"), labels, len(input_ids))
        logits = self(input_ids, **batch).astype(jnp.float32)
        if problem == SINGLE:
            counts = labels != IGNORED
            is_label = labels[:, None] == jnp.arange(self.config.num_labels)[None]
            losses = optax.softmax_cross_entropy(logits, is_label.astype(jnp.float32))
            return losses.sum(), counts.sum()
        each = optax.squared_error if problem == REGRESSION else optax.sigmoid_binary_cross_entropy
        return each(logits, labels.astype(jnp.float32)).mean(1).sum(), jnp.int32(len(labels))

    def _problem(self, check: Checks, labels: Any, rows: int) -> tuple[str, Any]:
        """The kind of problem, which the labels tell if the config does not, and their shape."""
        problem, classes = self.config.problem_type, self.config.num_labels
        if problem is None:
            is_whole = jnp.issubdtype(labels.dtype, jnp.integer)
            problem = REGRESSION if classes == 1 else SINGLE if is_whole else MULTIPLE
        shape = (rows,) if problem == SINGLE else (rows, classes)
        is_one_a_row = labels.shape in ((rows,), (rows, 1)) and np.prod(shape) == rows
        why = "" if self.config.problem_type else f", as {labels.dtype} labels mean by default"
        got, needs = f"has shape {list(labels.shape)}", f"{list(shape)} for {problem}{why}"
        check.require(labels.shape == shape or is_one_a_row, "labels", got, needs)
        if problem == SINGLE:
            check.integers("labels", labels)
        return problem, labels.reshape(shape)

    @classmethod
    def _read_config(cls, settings: Settings) -> DecoderConfig:
        classes = len(settings.section("id2label").values) or settings.size("num_labels", 2)
        if settings.size("num_labels", classes) != classes:
            settings.refuse("num_labels", f"the number of entries in id2label, {classes}")
        problem = settings.one_of("problem_type", None, SINGLE, MULTIPLE, REGRESSION)
        if problem == SINGLE and classes == 1:
            settings.refuse("problem_type", f'"{REGRESSION}" or "{MULTIPLE}" for a single label')
        config = super()._read_config(settings)
        return dataclasses.replace(config, num_labels=classes, problem_type=problem)


def _refuse_packing(batch: dict[str, Any]) -> None:
    if batch.get("segment_ids") is not None:
        raise ValueError("a classifier got segment_ids; it needs one sequence in each row")
