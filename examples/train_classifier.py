"""Define a small convolutional classifier, train it with SGD and with Adam, and save it.

The data are the 8×8 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI).
"""

import argparse
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import brojax
from brojax import nn, ops, optim


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nn.Conv(1, 16, (3, 3), rngs=rngs)
        self.conv2 = nn.Conv(16, 32, (3, 3), rngs=rngs)
        self.norm = nn.GroupNorm(32, num_groups=4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nn.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images):
        x = ops.relu(self.conv1(images))
        x = ops.max_pool2d(ops.relu(self.norm(self.conv2(x))), kernel=2)
        return self.head(self.dropout(x.reshape(len(x), -1)))

    def loss(self, images, labels):
        logits = self(images)
        accuracy = (logits.argmax(-1) == labels).mean()
        return ops.softmax_cross_entropy(logits, labels).mean(), {"accuracy": accuracy}


def digits():
    """The training set and a held-out quarter."""
    data = load_digits()
    images = data.images[..., None].astype(np.float32) / 8 - 1
    rows = train_test_split(np.arange(len(images)), stratify=data.target, random_state=0)
    return [{"images": images[part], "labels": data.target[part]} for part in rows]


def plot(histories, file):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, records in histories.items():
        points = [(r["step"], r["eval_loss"]) for r in records if "eval_loss" in r]
        axes.plot(*zip(*points, strict=True), label=name)
    axes.set(xlabel="step", ylabel="held-out loss", yscale="log", title="Handwritten digits")
    axes.legend()
    figure.savefig(file, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/classifier"), metavar="DIR")
    parser.add_argument("--toy", action="store_true", help="a few steps, only to check the script")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    steps = 20 if options.toy else 600
    training, held_out = digits()

    def batch(number):
        rows = np.random.default_rng(number).choice(len(training["labels"]), 64, replace=False)
        return {name: array[rows] for name, array in training.items()}

    optimizers = {
        "SGD": optim.sgd(optax.cosine_decay_schedule(0.02, steps), momentum=0.9),
        "Adam": optim.adam(optax.cosine_decay_schedule(0.005, steps)),
    }
    histories = {}
    for name, optimizer in optimizers.items():
        model = Classifier(nnx.Rngs(0))
        histories[name] = brojax.train(
            model, batch, optimizer=optimizer, steps=steps, eval_data=[held_out], eval_every=50
        )
        print(f"{name}: {histories[name][-1]['eval_accuracy']:.1%} held-out accuracy")
    plot(histories, options.out / "sgd_vs_adam.png")

    weights = options.out / "classifier.safetensors"
    brojax.save_weights(model, weights)
    restored = Classifier(nnx.Rngs(1))
    brojax.load_weights(restored, weights)
    accuracy = brojax.evaluate(restored, [held_out])["accuracy"]
    print(f"Reloaded: {accuracy:.1%} held-out accuracy")
    print(f"The weights and the plot are in {options.out}")


if __name__ == "__main__":
    main()
