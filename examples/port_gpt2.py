"""Register GPT-2, which brojax does not have, and continue a prompt with distilgpt2.

    python examples/port_gpt2.py
    python examples/port_gpt2.py finetune distilbert/distilgpt2 notes.txt --out tuned

With arguments it is the `brojax` command, and knows GPT-2 too. The port has no dropout.
"""

import dataclasses
import sys
from typing import Literal

from flax import nnx

import brojax
from brojax import StoredAs, cli, models, nn, ops

MODEL, PROMPT = "distilbert/distilgpt2", "The best way to learn a language is"

# GPT-2 stores its matrices as [in, out], and the query, key and value in one.
LAYERS = {
    "q_proj": StoredAs("c_attn", transpose=True, part=0),
    "k_proj": StoredAs("c_attn", transpose=True, part=1),
    "v_proj": StoredAs("c_attn", transpose=True, part=2),
    "o_proj": StoredAs("c_proj", transpose=True),
    "up": StoredAs("mlp.c_fc", transpose=True),
    "down": StoredAs("mlp.c_proj", transpose=True),
}


class Block(nnx.Module):
    def __init__(self, config, **options):
        width, hidden = config.n_embd, config.n_inner or 4 * config.n_embd
        self.ln_1 = nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **options)
        self.attn = nn.SelfAttention(width, num_heads=config.n_head, causal=True, **options)
        self.ln_2 = nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **options)
        self.up = nn.Linear(width, hidden, **options)
        self.down = nn.Linear(hidden, width, **options)

    def __call__(self, x, sequences, cache):
        if cache is None:
            y = self.attn(self.ln_1(x), key_mask=sequences.mask, segment_ids=sequences.segment_ids)
        else:
            y, cache = self.attn.extend(cache, self.ln_1(x), lengths=sequences.lengths)
        x = x + y
        return x + self.down(ops.gelu(self.up(self.ln_2(x)))), cache


class GPT2(models.LanguageModel):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(models.LanguageModel.Config):
        n_embd: int
        n_head: int
        n_layer: int
        n_positions: int
        n_inner: int | None = None
        layer_norm_epsilon: float = 1e-5
        activation_function: Literal["gelu_new"] = "gelu_new"  # Any other is refused.
        scale_attn_weights: Literal[True] = True
        scale_attn_by_inverse_layer_idx: Literal[False] = False

        context_length = property(lambda self: self.n_positions)

    # The first checkpoints have no `transformer.` before their names.
    renames = (LAYERS | {"": "transformer.", "lm_head.": "lm_head."}, LAYERS)

    def __init__(self, config, **options):
        self.config, width, tokens = config, config.n_embd, config.vocab_size
        self.wte = nn.Embed(tokens, width, **options)
        self.wpe = nn.Embed(config.n_positions, width, **options)
        self.h = nnx.List([Block(config, **options) for _ in range(config.n_layer)])
        self.ln_f = nn.LayerNorm(width, epsilon=config.layer_norm_epsilon, **options)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else nn.Linear(width, tokens, use_bias=False, **options)

    def get_input_embeddings(self):
        return self.wte

    def init_layer_caches(self, batch_size, max_length):
        return [block.attn.init_cache(batch_size, max_length) for block in self.h]

    def forward(self, input_ids, sequences, caches):
        x = self.wte(input_ids) + self.wpe(sequences.positions)
        caches = list(caches or [None] * len(self.h))
        for i, block in enumerate(self.h):
            x, caches[i] = models.run_block(block, x, sequences, caches[i])
        return self.ln_f(x), caches


brojax.register("gpt2", GPT2)

if __name__ == "__main__":
    if sys.argv[1:]:
        cli.main()
    model, processor = brojax.load(MODEL), brojax.load_processor(MODEL)
    new_ids = brojax.generate(model, model.prepare(**processor(PROMPT)), max_new_tokens=20)
    print(PROMPT + processor.decode(new_ids[0]))
