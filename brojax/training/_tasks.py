"""What `brojax finetune` does in one way for text, and in another for a family's own data."""

from typing import Any, Protocol

from flax import nnx

import brojax
from brojax._target import target
from brojax.models._language_model import LanguageModel
from brojax.training._batches import on_one_date
from brojax.training._recipe import Recipe
from brojax.training._sources import Pinned


class Task(Protocol):
    """A registry entry may name one. Making it checks the data, and needs no weights."""

    processor: Any  # Saved with the model.
    batches: int | None  # In one pass over the data, if it has passes.
    remat: bool  # By default.

    def __init__(
        self, recipe: Recipe, outline: Any, base: Pinned, adapter: Pinned | None, date: str | None
    ) -> None: ...

    def notes(self) -> list[str]:
        """What is about to be learnt."""

    def preview(self) -> tuple[list[str], str]:
        """Further notes, and a few examples as the model will see them."""

    def fit(self, model: Any) -> None:
        """Change the model as the data needs."""

    def arguments(self, model: Any) -> dict[str, Any]:
        """For `train`: `data`, `eval_data`, and any others."""


class TextTask:
    """Any language model, on the rows that `load_dataset` reads."""

    def __init__(
        self, recipe: Recipe, outline: Any, base: Pinned, adapter: Pinned | None, date: str | None
    ) -> None:
        if not isinstance(outline, LanguageModel):
            raise ValueError(
                f"finetune has no recipe for {recipe.model}, which is a {type(outline).__name__} "
                "and no language model; train it with brojax.train"
            )
        self.recipe, self.remat = recipe, not target().is_cpu
        self.processor = brojax.load_processor(
            base.name,
            revision=base.commit,
            max_pixels=recipe.max_pixels,
            chat_template=recipe.chat_template,
            chat_template_kwargs=recipe.chat_template_kwargs,
            adapter=adapter.folder if adapter else None,
        )
        if recipe.add_token:
            self.processor._add_tokens(list(recipe.add_token))
        self.fit(outline)
        usual = min(512 if target().is_cpu else 2048, outline.config.context_length)
        options: Any = {"seq_len": recipe.seq_len or usual, "chat": recipe.chat, **recipe.batching}
        dataset = brojax.load_dataset(recipe.data, self.processor, outline, **options)
        self.dataset = on_one_date(dataset, date)
        self.batches: int | None = len(self.dataset)

    def notes(self) -> list[str]:
        return [self.dataset.summary]

    def preview(self) -> tuple[list[str], str]:
        return [], self.dataset._preview()

    def fit(self, model: Any) -> None:
        if self.recipe.add_token or self.recipe.adapter is not None:
            brojax.grow_vocabulary(model, self.processor)

    def arguments(self, model: Any) -> dict[str, Any]:
        arguments = {"data": self.dataset, "eval_data": self.dataset.held_out}
        if self.recipe.freeze_vision:
            arguments["trainable"] = nnx.Not(nnx.PathContains(model._encoder_and_rest[0]))
        return arguments
