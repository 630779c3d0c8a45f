"""Train a small Qwen3-Next from scratch on the Python documentation that ships with Python.

Three delta-net layers and one of attention, each with experts, read packed paragraphs. The script
writes the loss plot to OUT/run, and to OUT/model a folder that brojax and transformers load.
Ctrl-C saves the run, and the same command carries on with it.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import optax
from flax import nnx
from tokenizers import ByteLevelBPETokenizer

import brojax

CONFIG = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "vocab_size": 1024,
    "eos_token_id": 0,
    "tie_word_embeddings": True,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "max_position_embeddings": 256,
    # Every fourth layer attends.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    # The others are delta nets.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "output_router_logits": True,  # Adds the balance loss.
    "router_aux_loss_coef": 0.01,
}
TOY = {"hidden_size": 32, "num_hidden_layers": 1}
PROMPTS = ["The return value", "If the object", "A class definition"]


def paragraphs():
    """The topics overlap, so each paragraph is kept once, on one line."""
    lines = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return [line for line in dict.fromkeys(lines) if len(line) > 40]


def write_tokenizer(texts, folder):
    pairs = ByteLevelBPETokenizer()
    end = "<|endoftext|>"
    pairs.train_from_iterator(
        texts, CONFIG["vocab_size"], special_tokens=[end], show_progress=False
    )
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pairs.save(str(folder / "tokenizer.json"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default runs/qwen3_next")
    parser.add_argument("--steps", type=int, help="by default 500")
    parser.add_argument("--toy", action="store_true", help="a tiny model, in seconds")
    args = parser.parse_args()
    steps = args.steps or (50 if args.toy else 500)
    out = args.out or Path("runs/toy" if args.toy else "runs") / "qwen3_next"
    if (out / "model/config.json").exists() and not (out / "run/run.json").exists():
        parser.error(f"{out} holds a model, which would be lost; choose another --out")

    texts, folder = paragraphs(), out / "model"
    model = brojax.from_config(CONFIG | TOY if args.toy else CONFIG, rngs=nnx.Rngs(0))
    if not (folder / "tokenizer.json").exists():
        write_tokenizer(texts, folder)
    processor = brojax.load_processor(folder)
    rows = [{"text": text} for text in texts]
    data = brojax.load_dataset(
        rows, processor, model, seq_len=256, batch_size=4, eval_fraction=0.05
    )
    print(data.summary)

    schedule = optax.warmup_cosine_decay_schedule(0.0, 3e-3, steps // 10, steps)
    optimizer = brojax.optim.adamw(
        schedule,
        b2=0.95,
        weight_decay=0.5,
        mask=lambda weights: {name: weight.ndim > 1 for name, weight in weights.items()},
    )
    records = brojax.train(
        model,
        data,
        optimizer=optimizer,
        steps=steps,
        clip_norm=1.0,
        eval_data=data.held_out,
        eval_every=50,
        out=out / "run",
        resume=True,
    )
    print(f"held-out loss: {records[0]['eval_loss']:.2f} -> {records[-1]['eval_loss']:.2f}")

    batch = model.prepare(**processor(PROMPTS))
    ids = brojax.generate(model, batch, max_new_tokens=48, temperature=0.6, key=jax.random.key(0))
    for prompt, text in zip(PROMPTS, processor.decode(ids), strict=True):
        print(f"> {prompt}{text}")

    brojax.save(model, folder)
    print(f"saved the model in {folder}, and the loss plot in {out / 'run' / 'loss.png'}")


if __name__ == "__main__":
    main()
