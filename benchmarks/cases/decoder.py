"""SmolLM2-135M, with its published weights in float32, beside transformers."""

import functools

import numpy as np

from benchmarks.harness import Case, Contender, jitted

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def token_ids(rows, length):
    return np.random.default_rng(0).integers(100, 20_000, (rows, length))


def load_ours(layers, dtype="float32"):
    import brojax

    model = brojax.load(MODEL, dtype=dtype)
    del model.model.layers[layers:]
    return model


def load_theirs(layers):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=layers
    )


def our_decoding(layers, prompt, new, dtype="float32"):
    import brojax

    model = load_ours(layers, dtype)
    batch = model.prepare(input_ids=token_ids(1, prompt))
    return lambda: [brojax.generate(model, batch, max_new_tokens=new, stop_ids=())]


def their_decoding(layers, prompt, new):
    import torch

    model, ids = load_theirs(layers), torch.from_numpy(token_ids(1, prompt))
    options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None}
    return lambda: [model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, prompt:]]


def our_gradients(layers, rows, length):
    import jax

    model, ids = load_ours(layers), token_ids(rows, length)
    step = jax.value_and_grad(lambda model, batch: model.loss(**batch))
    run = jitted(step, model, model.prepare(input_ids=ids, labels=ids))
    return lambda: run()[:2]  # The loss, and the embedding's gradient.


def their_gradients(layers, rows, length):
    import torch

    model, ids = load_theirs(layers), torch.from_numpy(token_ids(rows, length))

    def run():
        model.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return [loss, model.model.embed_tokens.weight.grad]

    return run


def training_flops(layers, rows, length):
    """Of the matrix products, with the half of attention that the causal mask leaves."""
    weights = layers * 576 * (2 * 576 + 2 * 192 + 3 * 1536) + 576 * 49152
    return 6 * rows * length * (weights + layers * 576 * length)


def gradient_case(rows, length, rounds):
    return Case(
        f"smollm2/loss and gradients {rows}x{length}",
        [Contender("brojax", our_gradients), Contender("transformers", their_gradients, peer=True)],
        size={"layers": 30, "rows": rows, "length": length},
        toy={"layers": 1, "length": 16},
        rounds=rounds,
        flops=training_flops,
    )


CASES = [
    Case(
        "smollm2/decode 64 tokens",
        [
            Contender("brojax", our_decoding),
            # As `load` leaves them. The arithmetic is in float32 all the same.
            Contender("brojax, bfloat16 weights", functools.partial(our_decoding, dtype=None)),
            Contender("transformers", their_decoding, peer=True),
        ],
        size={"layers": 30, "prompt": 16, "new": 64},
        toy={"layers": 1, "new": 2},
        tolerance=0,
        rounds=3,
    ),
    gradient_case(2, 256, rounds=3),
    gradient_case(1, 2048, rounds=1),
]
