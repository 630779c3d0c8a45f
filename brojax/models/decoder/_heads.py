"""The decoder with each of its heads, and which one a checkpoint holds."""

from collections.abc import Collection
from typing import Any, ClassVar, NoReturn

from jaxtyping import Array, Float, Int

from brojax.models._pretrained import Pretrained
from brojax.models._registry import architectures
from brojax.models._settings import Settings
from brojax.models.decoder._classifier import SequenceClassifier
from brojax.models.decoder._model import CausalDecoder, DecoderModel


class BareDecoder(DecoderModel):
    """A decoder that was saved without a head, as embedding models are."""

    def __call__(self, input_ids: Int[Array, "B T"], **batch: Any) -> Float[Array, "B T C"]:
        """The same as `hidden_states`."""
        return self.hidden_states(input_ids, **batch)

    def loss(self, *arrays: Any, **batch: Any) -> NoReturn:
        raise TypeError(
            "the checkpoint has no head, so the model has no loss; give train a loss_fn of your "
            "own, on model.hidden_states"
        )

    @property
    def renames(self) -> tuple[dict[str, str], ...]:
        """What a checkpoint with a head has under `model` lies at the top."""
        ways = ({"model.": "model."} | way for way in super().renames)
        return tuple({path: name.removeprefix("model.") for path, name in w.items()} for w in ways)


class TextModel(CausalDecoder):
    """A family's language model, which gives way to a relative if the head is another."""

    _bare: ClassVar[type[Pretrained]] = BareDecoder
    _classifier: ClassVar[type[Pretrained]] = SequenceClassifier

    @classmethod
    def _class_for(cls, settings: Settings, tensors: Collection[str]) -> type[Pretrained]:
        """The tensors decide, if they are known: embedding models often call themselves causal."""
        names = architectures(settings.values)
        is_classifier = any(name.endswith("ForSequenceClassification") for name in names)
        is_bare = any(name.endswith("Model") for name in names)
        if tensors:
            # A head that scores each token has the same name.
            is_classifier = "score.weight" in tensors and (is_classifier or not names)
            is_bare = any(f"{at}embed_tokens.weight" in tensors for at in ("", "language_model."))
        return cls._classifier if is_classifier else cls._bare if is_bare else cls
