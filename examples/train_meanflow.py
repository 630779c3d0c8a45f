"""Train a MeanFlow generator, which draws a digit in one step. Its loss needs forward mode.

The data are the 8×8 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI). At time
t, an image is `(1 − t)·clean + t·noise`, and moves with the velocity `v = noise − clean`. The model
predicts u, the mean velocity between an earlier time r and t (Geng et al., 2025). Differentiating
that definition gives the target `u = v − (t − r)·du/dt`, where `jax.jvp` supplies du/dt.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import brojax
from brojax import nn, ops, optim

PIXELS, BATCH = 64, 256


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nn.RMSNorm(width, rngs=rngs)
        self.mlp = nn.GatedMLP(width, width, rngs=rngs)

    def __call__(self, x, condition):
        return x + self.mlp(self.norm(x) + condition)


class MeanFlow(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.times = nn.Linear(2, width, rngs=rngs)
        self.labels = nn.Embed(10, width, embedding_init=jax.random.normal, rngs=rngs)
        self.stem = nn.Linear(PIXELS, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(depth)])
        self.head = nn.Linear(width, PIXELS, kernel_init=jax.nn.initializers.zeros, rngs=rngs)

    def __call__(self, images, r, t, labels):
        condition = self.times(4 * jnp.concatenate([t, t - r], -1)) + self.labels(labels)
        x = self.stem(images)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x)

    def loss(self, images, labels, r, t, noise):
        noisy, velocity = (1 - t) * images + t * noise, noise - images
        with ops.use_implementation("autodiff"):
            u, du_dt = jax.jvp(
                lambda noisy, t: self(noisy, r, t, labels), (noisy, t), (velocity, jnp.ones_like(t))
            )
        errors = ops.l2_loss(u, jax.lax.stop_gradient(velocity - (t - r) * du_dt)).mean(-1)
        # The target moves with the model, so the rows that are far off count for less.
        return jnp.log1p(errors).mean()


@nnx.jit
def sample(model, labels, noise):
    """One step, from t = 1 to r = 0."""
    t = jnp.ones((len(labels), 1))
    return (noise - model(noise, 0 * t, t, labels)).clip(-1, 1)


def save_grid(samples, file):
    """Dark ink on white, with one column for each digit."""
    ink = np.pad((samples.reshape(-1, 8, 8) + 1) / 2, ((0, 0), (1, 1), (1, 1)))
    grid = ink.reshape(-1, 10, 10, 10).swapaxes(1, 2).reshape(-1, 100)
    picture = Image.fromarray(np.uint8(255 * (1 - grid)))
    picture.resize((6 * picture.width, 6 * picture.height), Image.Resampling.BICUBIC).save(file)


def spread(images, labels):
    """How far the pixels vary within a class. It is 0 for a model that draws each class's mean."""
    return np.mean([images[labels == digit].std(0) for digit in range(10)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/meanflow"), metavar="DIR")
    parser.add_argument("--toy", action="store_true", help="a small model, for a few seconds")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    width, depth, steps, peak_rate = (96, 1, 150, 1e-2) if options.toy else (192, 4, 3000, 3e-3)
    data = load_digits()
    images = data.data.astype(np.float32) / 8 - 1

    def batch(number):
        rng = np.random.default_rng(number)
        rows = rng.choice(len(images), BATCH, replace=False)
        r, t = np.sort(rng.random((2, BATCH, 1), np.float32), 0)
        r[::2] = t[::2]  # Half of the rows teach the velocity itself, on which the others build.
        noise = rng.standard_normal((BATCH, PIXELS), np.float32)
        return {"images": images[rows], "labels": data.target[rows], "r": r, "t": t, "noise": noise}

    model = MeanFlow(width, depth, nnx.Rngs(0))
    rate = optax.warmup_cosine_decay_schedule(0, peak_rate, steps // 10, steps)
    brojax.train(model, batch, optimizer=optim.adam(rate, b2=0.99), steps=steps, clip_norm=1.0)
    brojax.save_weights(model, options.out / "meanflow.safetensors")

    labels = np.tile(np.arange(10), 50)
    noise = np.random.default_rng(steps).standard_normal((len(labels), PIXELS), np.float32)
    samples = np.asarray(sample(model, labels, noise))
    save_grid(samples[:80], options.out / "samples.png")
    agreement = SVC().fit(images, data.target).score(samples, labels)
    variety = spread(samples, labels) / spread(images, data.target)
    print(
        f"A classifier of real digits reads {agreement:.0%} of the samples as the digit asked for."
    )
    print(f"Within a class, they vary {variety:.0%} as much as real digits do.")
    print(f"The samples and the weights are in {options.out}")


if __name__ == "__main__":
    main()
