"""The example that imports DINOv2 into a module of its own, on the published weights."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flax import nnx
from transformers import AutoModel, AutoModelForImageClassification

pytestmark = pytest.mark.parity

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_dinov2.py"


@torch.no_grad()
def test_transformers_loads_what_it_trained_and_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--steps", "2", "--out", str(tmp_path)])
    names = runpy.run_path(str(EXAMPLE))
    trained, fresh = names["main"](), names["pretrained"](classes=10)
    images = np.random.default_rng(0).normal(size=(2, names["SIDE"], names["SIDE"], 3)).astype("f")
    pixels, ours = torch.tensor(images).permute(0, 3, 1, 2), nnx.jit(type(fresh).__call__)

    reference, report = AutoModelForImageClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    np.testing.assert_allclose(ours(trained, images), reference(pixels).logits, atol=1e-3, rtol=0)
    assert not np.allclose(trained.blocks[0].up.kernel[...], fresh.blocks[0].up.kernel[...])

    fresh.classifier = nnx.Sequential(nnx.identity)
    tokens = AutoModel.from_pretrained(names["MODEL"])(pixels).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], -1)
    np.testing.assert_allclose(ours(fresh, images), expected, atol=1e-3, rtol=0)
