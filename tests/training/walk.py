"""A run whose held-out loss at each step is chosen beforehand."""

import jax
import numpy as np

import brojax
from brojax.sharding._hosts import to_host
from tests.training.resuming import run
from tests.training.toy import Point

# After step n the weight is n, and its held-out loss is the nth of these.
LOSSES = np.float32([0, 5, 3, 4, 2, np.nan, 2, 6, 1, 7])


def looked_up(model, losses):
    steps = model.at[0]
    held_out = losses[steps.astype(int)]
    return held_out - steps + jax.lax.stop_gradient(steps), {"score": held_out}


def walk(out, steps=9, **options):
    options = {"optimizer": brojax.optim.sgd(1.0), "eval_data": [LOSSES], "eval_every": 1} | options
    records = run(model := Point(), out, steps, [np.zeros(10, "f")], loss_fn=looked_up, **options)
    return records, to_host(model.at[...])[0]
