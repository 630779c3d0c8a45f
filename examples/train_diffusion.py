"""Train a small diffusion U-Net from scratch, and draw a grid of class-conditioned digits.

The data are the 8×8 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI). At time
t, an image is `cos(a)·clean + sin(a)·noise` with `a = t·π/2`, and the model predicts its velocity,
`cos(a)·noise − sin(a)·clean`.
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

WIDTH, CONDITION, TOKENS = 32, 64, 4


class LabelAttention(nnx.Module):
    """The pixels, modulated by the time, attend to the tokens that describe the class."""

    def __init__(self, features, rngs):
        self.norm = nn.LayerNorm(features, use_scale=False, use_bias=False, rngs=rngs)
        self.modulation = nn.Linear(CONDITION, 2 * features, rngs=rngs)
        self.attention = nn.CrossAttention(features, CONDITION, num_heads=2, rngs=rngs)

    def __call__(self, x, time, tokens):
        pixels = x.reshape(len(x), -1, x.shape[-1])
        scale, shift = jnp.split(self.modulation(ops.silu(time)), 2, -1)
        queries = ops.modulate(self.norm(pixels), scale, shift)
        return x + self.attention(queries, tokens).reshape(x.shape)


class UNet(nnx.Module):
    def __init__(self, rngs):
        def block(*features):
            return nn.ResBlock(*features, condition_features=CONDITION, num_groups=8, rngs=rngs)

        self.time = nn.Linear(CONDITION, CONDITION, rngs=rngs)
        self.labels = nn.Embed(10, TOKENS * CONDITION, embedding_init=jax.random.normal, rngs=rngs)
        self.stem = nn.Conv(1, WIDTH, (3, 3), rngs=rngs)
        self.down = block(WIDTH, WIDTH)
        self.attend = LabelAttention(WIDTH, rngs)
        self.middle = block(WIDTH, 2 * WIDTH)
        self.upsample = nn.ConvTranspose(2 * WIDTH, WIDTH, (2, 2), 2, rngs=rngs)
        self.up = block(WIDTH, WIDTH)
        self.norm = nn.GroupNorm(WIDTH, 8, rngs=rngs)
        self.head = nn.Linear(WIDTH, 1, kernel_init=jax.nn.initializers.zeros, rngs=rngs)

    def __call__(self, images, t, labels):
        time = self.time(ops.timestep_embedding(100 * t, dim=CONDITION))
        tokens = self.labels(labels).reshape(-1, TOKENS, CONDITION)
        fine = self.down(self.stem(images), time)
        coarse = self.middle(self.attend(ops.avg_pool2x(fine), time, tokens), time)
        return self.head(ops.silu(self.norm(self.up(fine + self.upsample(coarse), time))))

    def loss(self, images, labels, t, noise):
        angle = t[:, None, None, None] * np.pi / 2
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return ops.mse_loss(self(cos * images + sin * noise, t, labels), cos * noise - sin * images)


@nnx.jit(static_argnames="steps")
def sample(model, labels, key, steps):
    """DDIM: each step turns the image by a small angle, along its predicted velocity."""
    turn = np.pi / 2 / steps

    def step(images, t):
        velocity = model(images, jnp.full(len(labels), t), labels)
        return jnp.cos(turn) * images - jnp.sin(turn) * velocity, None

    noise = jax.random.normal(key, (len(labels), 8, 8, 1))
    return jax.lax.scan(step, noise, jnp.arange(steps, 0, -1) / steps)[0].clip(-1, 1)


def save_grid(samples, file):
    """Dark ink on white, with one column for each digit."""
    ink = np.pad((samples[..., 0] + 1) / 2, ((0, 0), (1, 1), (1, 1)))
    grid = ink.reshape(-1, 10, 10, 10).swapaxes(1, 2).reshape(-1, 100)
    picture = Image.fromarray(np.uint8(255 * (1 - grid)))
    picture.resize((6 * picture.width, 6 * picture.height), Image.Resampling.BICUBIC).save(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"), metavar="DIR")
    parser.add_argument("--toy", action="store_true", help="a few steps, only to check the script")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    steps, sampling_steps = (20, 2) if options.toy else (1500, 30)
    data = load_digits()
    images = data.images[..., None].astype(np.float32) / 8 - 1

    def batch(number):
        rng = np.random.default_rng(number)
        rows = rng.choice(len(images), 48, replace=False)
        t, noise = rng.random(48, np.float32), rng.standard_normal((48, 8, 8, 1), np.float32)
        return {"images": images[rows], "labels": data.target[rows], "t": t, "noise": noise}

    model = UNet(nnx.Rngs(0))
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps)
    optimizer = optim.adam(rate, b2=0.99)
    records = brojax.train(model, batch, optimizer=optimizer, steps=steps, clip_norm=1.0)
    first, last = (np.mean([r["loss"] for r in part]) for part in (records[:3], records[-3:]))
    print(f"Mean loss of the first and the last three steps: {first:.3f} -> {last:.3f}")
    brojax.save_weights(model, options.out / "unet.safetensors")

    labels = np.tile(np.arange(10), 8)
    samples = np.asarray(sample(model, labels, jax.random.key(0), sampling_steps))
    save_grid(samples, options.out / "samples.png")
    reader = SVC().fit(images.reshape(-1, 64), data.target)
    agreement = reader.score(samples.reshape(-1, 64), labels)
    print(
        f"A classifier of real digits reads {agreement:.0%} of the samples as the digit asked for."
    )
    print(f"The samples and the weights are in {options.out}")


if __name__ == "__main__":
    main()
