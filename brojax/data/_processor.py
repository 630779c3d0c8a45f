"""Text and chat messages to the arrays that a model's `prepare` takes."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Conversation = Sequence[Mapping[str, Any]]

TEXT_ONLY = "this model reads only text, and was given an image"


class TextProcessor:
    """Tokenises prompts. `tokenizer` is the transformers object that does the work.

    A processor that takes images sets `_image_token_id` and overrides the two `_image_` methods.
    """

    _image_token_id: int | None = None  # The chat template writes one for each image.
    _video_token_id: int | None = None

    def __init__(self, folder: Path) -> None:
        # Given none of these, transformers builds a tokenizer that knows no words.
        if not any(
            (folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder} has no tokenizer files")
        load = import_transformers().AutoTokenizer.from_pretrained
        try:
            self.tokenizer = load(folder, trust_remote_code=False)
            if isinstance(self.tokenizer.model_max_length, str):
                raise ValueError("model_max_length is text, and needs to be a number")
        except Exception as error:  # The tokenizers library raises the base class.
            raise ValueError(f"the tokenizer files in {folder} cannot be read: {error}") from error

    def __call__(
        self,
        text: str | Sequence[str] | None = None,
        *,
        messages: Conversation | Sequence[Conversation] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Return `input_ids` and `attention_mask`, [B, T], padded on the right.

        Args:
            text: one text or several, taken as they are.
            messages: one conversation or several, put through the chat template.
            add_generation_prompt: end each conversation with the start of the assistant's turn.
            chat_template_kwargs: variables of the template, such as `enable_thinking` or `tools`.
        """
        if (text is None) == (messages is None):
            raise TypeError("pass either text or messages")
        if messages is None:
            if chat_template_kwargs:
                raise TypeError("chat_template_kwargs need messages; a text is taken as it is")
            texts = [text] if isinstance(text, str) else list(text or ())
        else:
            options = add_generation_prompt, chat_template_kwargs or {}
            texts = [self._render(chat, *options) for chat in as_batch(messages)]
        if not texts:
            raise ValueError("there is no text to tokenise")
        # A chat template writes the special tokens itself.
        rows = self.tokenizer(texts, add_special_tokens=messages is None, verbose=False)
        return self._pad(rows["input_ids"])

    def decode(self, ids: Any) -> Any:
        """The text of ids [T], or a list of texts for ids [B, T], without special tokens."""
        return self.tokenizer.decode(
            np.asarray(ids).tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _image_lengths(self, images: Sequence[Any]) -> list[int]:
        """How many placeholder tokens each image takes, found without decoding its pixels."""
        raise ValueError(TEXT_ONLY)

    def _image_arrays(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        """What `prepare` takes for a batch's images, given in the order of their placeholders."""
        raise ValueError(TEXT_ONLY)

    def _render(
        self, conversation: Conversation, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("this checkpoint has no chat template; pass text, not messages")
        apply = self.tokenizer.apply_chat_template
        if variables:
            options = inspect.signature(apply).parameters.keys() - {"tools", "documents"}
            if taken := variables.keys() & options:
                raise ValueError(
                    f"chat_template_kwargs holds {min(taken)}, which is an option of transformers "
                    "and no variable of a template"
                )
        return apply(
            list(conversation),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )

    def _pad(self, rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.tokenizer.pad_token_id or 0, np.int32)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int32)}


def as_batch(messages: Any) -> Sequence[Conversation]:
    return [messages] if len(messages) and isinstance(messages[0], Mapping) else messages


def import_transformers() -> Any:
    """It takes over a second to import, and without this setting it warns that torch is missing."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers
