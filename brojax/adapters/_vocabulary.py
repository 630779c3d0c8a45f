"""Gives a language model rows for the tokens that were added to its tokenizer."""

from typing import Any

from flax import nnx

from brojax.adapters._frozen import freeze_as_changed, keep_training, own_weights
from brojax.adapters._tables import resize
from brojax.checkpoint._companions import TOKENIZERS, adopt, files_to_save, origin_with
from brojax.data._tokenizer_files import as_folder, read_tokenizer
from brojax.models._language_model import LanguageModel
from brojax.nn._lora import LoRA


def grow_vocabulary(model: nnx.Module, processor: Any) -> None:
    """Give `model`, in place, a row for each token of `processor` that its own tokenizer lacks.

    The new rows of the embedding and the head start at the mean of the old ones, and take the
    place of any spare rows. They train beside adapters too. From now on the model is saved with
    this tokenizer. With no new token, nothing changes.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"grow_vocabulary takes a language model, and got a {type(model).__name__}")
    files, rows = files_to_save(origin_with(model, processor)), model.config.vocab_size
    known, needed = min(_own_tokens(model) or rows, rows), _count(processor.tokenizer)
    if needed <= known:
        return
    resize(model, max(rows, needed), range(max(known, model._origin.rows_in_use), needed))
    for layer in (model.get_input_embeddings(), model.lm_head):
        for weight in own_weights(layer).values() if layer is not None else ():
            (freeze_as_changed if isinstance(layer, LoRA) else keep_training)(weight)
    adopt(model, files, processor)


def _own_tokens(model: LanguageModel) -> int | None:
    """Fewer than the rows, where those were padded to a round number as Qwen's are."""
    files = dict(model._origin.files)
    if not TOKENIZERS & files.keys():
        return None
    with as_folder(files) as folder:
        return _count(read_tokenizer(folder))


def _count(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1
