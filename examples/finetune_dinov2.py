"""Import DINOv2, which brojax does not have, and fine-tune it to classify handwritten digits.

The data are the 8×8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI). The result is a
folder for transformers' `AutoModelForImageClassification`.
"""

import argparse
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import brojax
from brojax import nn, ops, optim

MODEL = "facebook/dinov2-small"
WIDTH, HEADS, DEPTH, PATCH, GRID = 384, 6, 12, 14, 37  # It was trained on 37×37 patches.
SIDE = 4 * PATCH  # Of our images.

# From parts of our names to those of the checkpoint's.
NAMES = {
    "patches": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "positions": "embeddings.position_embeddings",
    "blocks": "encoder.layer",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
    "scale1": "layer_scale1.lambda1",
    "scale2": "layer_scale2.lambda1",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nn.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nn.SelfAttention(WIDTH, num_heads=HEADS, rngs=rngs)
        self.scale1 = nnx.Param(jnp.ones(WIDTH))
        self.norm2 = nn.LayerNorm(WIDTH, rngs=rngs)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nn.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.scale2 = nnx.Param(jnp.ones(WIDTH))

    def __call__(self, x):
        x += self.scale1[...] * self.attention(self.norm1(x))
        return x + self.scale2[...] * self.down(ops.gelu(self.up(self.norm2(x)), approximate=False))


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.patches = nn.Conv(3, WIDTH, (PATCH, PATCH), PATCH, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, WIDTH)))
        self.mask_token = nnx.Param(jnp.zeros((1, WIDTH)))  # Unused, but transformers expects it.
        self.positions = nnx.Param(jnp.zeros((1, 1 + GRID * GRID, WIDTH)))
        self.blocks = nnx.List([Block(rngs) for _ in range(DEPTH)])
        self.layernorm = nn.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, images):
        x, positions = self.patches(images), self.positions[...]
        grid = positions[:, 1:].reshape(1, GRID, GRID, WIDTH)
        x += ops.resize2d(grid, size=x.shape[1:3], mode="bicubic", cubic_a=-0.75)
        first = jnp.repeat(self.cls_token[...] + positions[:, :1], len(x), axis=0)
        x = jnp.concatenate([first, x.reshape(len(x), -1, WIDTH)], axis=1)
        for block in self.blocks:
            x = block(x)
        x = self.layernorm(x)
        return self.classifier(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=-1))

    def loss(self, images, labels):
        return ops.softmax_cross_entropy(self(images), labels).mean()


def pretrained(classes):
    """The body draws no random weights, and the new head keeps those that it has drawn."""
    model = nnx.eval_shape(lambda: Classifier(nnx.Rngs(0)))
    small = nnx.initializers.normal(0.002)
    model.classifier = nn.Linear(2 * WIDTH, classes, kernel_init=small, rngs=nnx.Rngs(0))
    print(brojax.load_weights(model, MODEL, layout="torch", rename=NAMES, strict=False))
    return model


def save(model, labels, folder):
    """transformers' classifier has the body under `dinov2.`, and the head beside it."""
    rename = NAMES | {"": "dinov2.", "classifier.": "classifier."}
    brojax.save_weights(model, folder / "model.safetensors", layout="torch", rename=rename)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    config["architectures"] = ["Dinov2ForImageClassification"]
    config["id2label"] = dict(enumerate(labels))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def digits():
    """The training set and a held-out quarter, as colour images between -1 and 1."""
    data = load_digits()
    grey = ops.resize2d(data.images[..., None].astype(np.float32) / 8 - 1, size=SIDE)
    images = np.repeat(np.asarray(grey), 3, axis=-1)
    rows = train_test_split(np.arange(len(images)), stratify=data.target, random_state=0)
    return [{"images": images[part], "labels": data.target[part]} for part in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/finetune_dinov2"), metavar="DIR")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if (options.out / "config.json").exists():
        parser.error(f"{options.out} holds a model, which would be lost; choose another --out")
    training, held_out = digits()

    def batch(number):
        rows = np.random.default_rng(number).choice(len(training["labels"]), 16, replace=False)
        return {name: array[rows] for name, array in training.items()}

    def rates(peak):
        return optax.warmup_cosine_decay_schedule(0, peak, options.steps // 10, options.steps)

    def parts(weights):
        return {name: "head" if name.startswith("classifier.") else "body" for name in weights}

    # The new head has far to go, and the body would forget what it knows at that rate.
    optimizers = {"head": optim.adam(rates(1e-3)), "body": optim.adam(rates(2e-5))}
    model = pretrained(classes=10)
    brojax.train(model, batch, optimizer=optax.partition(optimizers, parts), steps=options.steps)
    logits = nnx.jit(lambda model, images: model(images))(model, held_out["images"])
    print(f"{np.mean(logits.argmax(-1) == held_out['labels']):.1%} held-out accuracy")
    save(model, "0123456789", options.out)
    print(f"transformers can load {options.out}")
    return model


if __name__ == "__main__":
    main()
