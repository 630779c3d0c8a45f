"""Fine-tune SmolLM2 on Python's own documentation, and write a folder that transformers loads.

It runs in float32 on a CPU, and in bfloat16 on the Pallas kernels on an NVIDIA GPU. Ctrl-C saves
the run, and the same command carries on with it.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import optax
from flax import nnx

import brojax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 'The "with" statement is used to'
TOY_CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


def paragraphs():
    """Each one once: a third of them repeat, and would turn up on both sides of the split."""
    found = (text.strip("\n") for topic in topics.values() for text in topic.split("\n\n"))
    distinct = {" ".join(text.split()): text for text in found}
    return [{"text": text} for words, text in distinct.items() if len(words) >= 80]


def sample(model, processor):
    draws = {"temperature": 0.7, "top_k": 40, "key": jax.random.key(0)}
    ids = brojax.generate(model, model.prepare(**processor(PROMPT)), max_new_tokens=48, **draws)
    return PROMPT + processor.decode(ids[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default runs/finetune_lm")
    parser.add_argument("--model", default=MODEL, help="a hub id or folder; by default SmolLM2")
    parser.add_argument("--steps", type=int, help="by default 24")
    parser.add_argument("--toy", action="store_true", help="a tiny random model, in seconds")
    args = parser.parse_args()
    steps = args.steps or (4 if args.toy else 24)
    out = args.out or Path("runs/toy" if args.toy else "runs") / "finetune_lm"
    if (out / "config.json").exists() and not (out / "run.json").exists():
        parser.error(f"{out} holds a model, which would be lost; choose another --out")

    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    print(f"{jax.devices()[0].device_kind}, {dtype}", flush=True)
    processor = brojax.load_processor(args.model)
    if args.toy:
        config = TOY_CONFIG | {"vocab_size": len(processor.tokenizer)}
        model = brojax.from_config(config, rngs=nnx.Rngs(0), dtype=dtype)
    else:
        model = brojax.load(args.model, dtype=dtype)
    rows = paragraphs()[:100] if args.toy else paragraphs()
    data = brojax.load_dataset(
        rows, processor, model, seq_len=256, batch_size=2, eval_fraction=0.03
    )
    print(data.summary)
    print(f"\nBefore:\n{sample(model, processor)}\n", flush=True)

    peak = 1e-2 if args.toy else 1e-4
    schedule = optax.warmup_cosine_decay_schedule(peak / 4, peak, steps // 8, steps, peak / 10)
    records = brojax.train(
        model,
        data,
        optimizer=brojax.optim.adamw(schedule),
        steps=steps,
        clip_norm=1.0,
        eval_data=data.held_out,
        out=out,
        resume=True,
    )
    print(f"\nAfter:\n{sample(model, processor)}\n")

    brojax.save(model, out)
    before, after = records[0]["eval_loss"], records[-1]["eval_loss"]
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    print(f"The model and loss.png are in {out}")


if __name__ == "__main__":
    main()
