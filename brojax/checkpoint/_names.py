"""Maps a pretrained model's weights to the tensors that stand for them on disk."""

from collections.abc import Collection, Iterator

from flax import nnx

from brojax.checkpoint._laying_out import laid_out
from brojax.checkpoint._pieces import Weight
from brojax.checkpoint._rename import Rename, renamed
from brojax.checkpoint._variables import variables
from brojax.models._pretrained import Carried, Pretrained
from brojax.nn._layout import Piece


def weights_on_disk(model: Pretrained, names: Collection[str]) -> list[Weight]:
    """Lay the weights out in the way that fits `names` best, or in the usual way if it is empty."""
    found = [x for x in variables(model, "torch") if isinstance(x.variable, nnx.Variable)]
    found = [x for x in found if not isinstance(x.variable, Carried)]

    def with_aliases(rename: Rename) -> Iterator[Weight]:
        aliases = {renamed(a, rename): renamed(b, rename) for a, b in model._aliases().items()}
        for weight in laid_out(found, rename, names, check=False):
            first = weight.pieces[0]
            copies = [a for a, name in aliases.items() if name == first.name and a in names]
            if copies and first.name not in names:  # Only the second name was stored.
                weight = weight._replace(pieces=(first._replace(name=copies.pop()),))
            yield weight._replace(copies=tuple(copies))

    candidates = (list(with_aliases(rename)) for rename in model.renames)
    weights = max(candidates, key=lambda x: sum(p.name in names for w in x for p in w.pieces))
    carried = getattr(model, "_carried", {})
    return weights + [Weight(variable, (Piece(name),)) for name, variable in carried.items()]
