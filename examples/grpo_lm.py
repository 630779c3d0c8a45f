"""Teach SmolLM2 to add, with GRPO and LoRA. It is told only whether each reply was right.

Ctrl-C saves the run, and the same command carries on with it.
"""

import argparse
import itertools
import random
import re
from pathlib import Path

import jax
from flax import nnx

import brojax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY_CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
HELD_OUT = 24  # Pairs of numbers, each asked in both orders.


def question(a, b):
    turns = {"system": "Be brief.", "user": f"What is {a} + {b}?"}
    return {"prompt": [{"role": r, "content": text} for r, text in turns.items()], "sum": a + b}


def questions(seed):
    """Those to train on, and those held out. No held-out pair is trained on in either order."""
    pairs = list(itertools.combinations(range(1, 16), 2))
    random.Random(seed).shuffle(pairs)
    asked = [question(*order) for pair in pairs for order in (pair, pair[::-1])]
    return asked[2 * HELD_OUT :], asked[: 2 * HELD_OUT]


def reward(replies, rows):
    """1 if the last number in the reply is the sum."""
    numbers = (re.findall(r"\d+", reply)[-1:] for reply in replies)
    return [last == [str(row["sum"])] for last, row in zip(numbers, rows, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default runs/grpo_lm")
    parser.add_argument("--steps", type=int, help="by default 20")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--toy", action="store_true", help="a tiny random model, in seconds")
    args = parser.parse_args()
    out = args.out or Path("runs/toy" if args.toy else "runs") / "grpo_lm"

    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    processor, rngs = brojax.load_processor(MODEL), nnx.Rngs(args.seed)
    trained, held_out = questions(args.seed)
    if args.toy:
        config = TOY_CONFIG | {"vocab_size": len(processor.tokenizer)}
        model, held_out = brojax.from_config(config, rngs=rngs, dtype=dtype), held_out[:4]
    else:
        model = brojax.load(MODEL, dtype=dtype)
    brojax.add_lora(model, rank=8, rngs=rngs)

    records = brojax.grpo(
        model,
        trained,
        reward,
        processor=processor,
        optimizer=brojax.optim.adam(5e-4),
        steps=args.steps or (2 if args.toy else 20),
        max_new_tokens=12,
        prompts_per_step=2 if args.toy else 4,
        samples=2 if args.toy else 8,
        eval_prompts=held_out,
        seed=args.seed,
        clip_norm=1.0,
        out=out,
        resume=True,
    )

    shown = held_out[:8:2]
    prompts = [model.prepare(**processor(messages=row["prompt"])) for row in shown]
    for row, ids in zip(shown, brojax.generate(model, prompts, max_new_tokens=12), strict=True):
        print(row["prompt"][-1]["content"], repr(processor.decode(ids)))
    brojax.save_lora(model, out / "adapter", base_model=MODEL)
    before, after = records[0]["eval_reward"], records[-1]["eval_reward"]
    print(f"\nRight on held-out sums: {before:.0%} before, {after:.0%} after")
    print(f"The adapter and loss.png are in {out}")


if __name__ == "__main__":
    main()
