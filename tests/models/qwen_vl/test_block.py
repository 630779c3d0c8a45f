import functools

import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from brojax import nn, ops, optim
from brojax.models import QwenVLVisionBlock


class Classifier(nnx.Module):
    """Reads each image's class off its first patch, which learns of the rest only by attention."""

    def __init__(self, rngs):
        self.embed = nn.Linear(1, 16, rngs=rngs)
        self.block = QwenVLVisionBlock(16, 32, num_heads=1, rngs=rngs)
        self.head = nn.Linear(16, 2, rngs=rngs)

    def __call__(self, pixels, offsets, positions):
        x = self.block(self.embed(pixels) + 1, offsets, positions=positions)
        return self.head(x[offsets[:-1]])


def marked_images(seed):
    """Dark images of varying size. The class is whether the bright patch is right or below."""
    rng = np.random.default_rng(seed)
    sizes, labels = rng.integers(2, 4, (16, 2)), rng.integers(0, 2, 16)
    positions = np.concatenate([np.indices(size).reshape(2, -1).T for size in sizes])
    offsets = np.append(0, sizes.prod(1).cumsum())
    pixels = np.zeros((16 * 9, 1), np.float32)
    pixels[offsets[:-1] + np.where(labels, sizes[:, 1], 1)] = 3
    return (pixels, offsets, np.pad(positions, ((0, len(pixels) - len(positions)), (0, 0)))), labels


def test_a_model_made_of_the_block_learns_where_a_patch_is():
    def loss(model, batch):
        inputs, labels = batch
        return ops.softmax_cross_entropy(model(*inputs), labels).mean()

    model = Classifier(nnx.Rngs(0))
    options = {"optimizer": optim.adam(1e-2), "steps": 100, "progress": False}
    brojax.train(model, marked_images, loss_fn=loss, **options)
    inputs, labels = marked_images(1000)
    np.testing.assert_array_equal(jax.jit(Classifier.__call__)(model, *inputs).argmax(-1), labels)


def test_sizes_that_do_not_fit_are_named():
    def build(features, num_heads):
        block = functools.partial(QwenVLVisionBlock, features, 8, num_heads=num_heads)
        return nnx.eval_shape(lambda: block(rngs=nnx.Rngs(0)))

    with pytest.raises(ValueError, match="num_heads is 3; it needs to divide the 16 features"):
        build(16, 3)
    with pytest.raises(ValueError, match="heads of 6 channels; it needs a multiple of 4"):
        build(12, 2)
    with pytest.raises(ValueError, match=r"x has shape \[1, 4, 8\]; it needs \[T, 8\]"):
        build(8, 2)(np.zeros((1, 4, 8)), np.array([0, 4]))
