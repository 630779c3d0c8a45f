import math
from pathlib import Path

import jax
import pytest

from brojax.sharding import weight_sharding
from tests.distributed.abstract import abstract_model

ROOT = Path(__file__).parents[2]
MODELS = [
    "sam-vit-huge",
    "Qwen3.5-0.8B-Base",
    "Qwen2.5-VL-3B-Instruct",
    "Qwen2.5-VL-7B-Instruct",
    "Qwen3-VL-8B-Instruct",
    "Qwen3.5-9B",
    "Qwen3.5-27B",
    "Qwen3.5-35B-A3B",
    "Qwen3-Next-80B-A3B-Instruct",
]


def table_row(name):
    model = abstract_model(ROOT / "tests/published" / name)
    weights = jax.tree.leaves(model)

    def held(devices):
        mesh = jax.sharding.AbstractMesh((devices,), ("fsdp",))
        return sum(math.prod(weight_sharding(x.shape, mesh).shard_shape(x.shape)) for x in weights)

    blocks = model.vision_encoder.layers if name.startswith("sam") else model.model.layers
    largest = max(sum(x.size for x in jax.tree.leaves(part)) for part in (*blocks, *weights))
    figures = (2 * held(1), *(16 * held(n) for n in (1, 8, 64)), 6 * largest)
    return " | ".join([f"| {name}", *(f"{n / 1e9:.1f}" for n in figures)]) + " |"


@pytest.mark.slow
def test_the_manuals_table_follows_from_the_published_configs():
    rows = "\n".join(map(table_row, MODELS))
    assert rows in (ROOT / "docs/many-devices.md").read_text(), rows
