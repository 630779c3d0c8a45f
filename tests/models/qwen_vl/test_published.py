import re
from pathlib import Path

import jax
import pytest
from flax import nnx

import brojax
from brojax.checkpoint._names import weights_on_disk

PUBLISHED = Path(__file__).parents[2] / "published"
# As transformers counts them: a tied head once, and no multi-token-prediction head.
PARAMETERS = {
    "Qwen2-VL-2B-Instruct": 2_208_985_600,
    "Qwen2-VL-7B-Instruct": 8_291_375_616,
    "Qwen2.5-VL-3B-Instruct": 3_754_622_976,
    "Qwen2.5-VL-7B-Instruct": 8_292_166_656,
    "Qwen3-VL-2B-Instruct": 2_127_532_032,
    "Qwen3-VL-4B-Instruct": 4_437_815_808,
    "Qwen3-VL-8B-Instruct": 8_767_123_696,
    "Qwen3.5-0.8B-Base": 852_985_920,
    "Qwen3.5-2B": 2_213_241_664,
    "Qwen3.5-4B": 4_539_265_536,
    "Qwen3.5-9B": 9_409_813_744,
    "Qwen3.5-27B": 27_356_728_560,
    "Qwen3.5-35B-A3B": 35_107_181_936,
}


def abstract(name, **options):
    return nnx.eval_shape(lambda: brojax.from_config(PUBLISHED / name, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize("name", PARAMETERS)
def test_published_configs_build_abstractly(name):
    model = abstract(name)
    assert sum(x.size for x in jax.tree.leaves(model)) == PARAMETERS[name]
    if (listing := PUBLISHED / name / "tensor_names.txt").exists():
        listed = {name for name in listing.read_text().split() if not model._carries(name)}
        # Where a weight has two layouts, its names on disk choose between them.
        found = {name.replace(".N.", f".{i}.") for name in listed for i in range(64)}
        weights = weights_on_disk(model, found if "A3B" in name else ())
        names = {piece.name for weight in weights for piece in weight.pieces}
        assert {re.sub(r"\.\d+\.", ".N.", name) for name in names} == listed
