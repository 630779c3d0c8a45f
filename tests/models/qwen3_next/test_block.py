import jax
import numpy as np
import optax
import pytest
from flax import nnx

import brojax
from brojax import nn
from brojax.models import Qwen3NextBlock
from tests.support import assert_close, normal
from tests.tiny import tiny_model, token_ids
from tests.tiny_hybrids import QWEN3_5, random_layer


class Recall(nnx.Module):
    """A user's own model, of the public layers and the block."""

    def __init__(self, rngs):
        self.embed = nn.Embed(8, 16, rngs=rngs)
        self.mixer = nn.GatedDeltaNet(16, num_heads=2, rngs=rngs)
        self.experts = nn.MixtureOfExperts(16, 16, num_experts=4, top_k=2, rngs=rngs)
        self.block = Qwen3NextBlock(16, 16, num_heads=2, full_attention=True, rngs=rngs)

    def loss(self, ids):
        x = self.embed(ids)
        x += self.mixer(x)
        y, load = self.experts.with_load(x)
        logits = self.embed.attend(self.block(x + y))
        recalled = optax.softmax_cross_entropy_with_integer_labels(logits[:, 2:], ids[:, :-2])
        return recalled.mean() + 0.01 * nn.MixtureOfExperts.balance_loss([load])


def test_a_users_own_model_learns_to_recall_an_earlier_token():
    model = jax.jit(lambda: Recall(nnx.Rngs(0)))()
    before = jax.tree.map(np.array, model)

    def batch(step):
        return {"ids": np.random.default_rng(step).integers(8, size=(8, 12))}

    records = brojax.train(model, batch, optimizer=optax.adam(0.02), steps=80, progress=False)
    assert records[-1]["loss"] < 0.2 * np.log(8)
    assert not any(map(np.array_equal, jax.tree.leaves(before), jax.tree.leaves(model)))


def test_attention_counts_its_own_positions_through_the_cache():
    block = random_layer(Qwen3NextBlock, 16, 8, num_heads=2, full_attention=True)
    x = np.asarray(normal(0, 1, 9, 16))

    @jax.jit
    def run(block):
        first, cache = block.extend(block.init_cache(1, 12), x[:, :6], lengths=np.array([3]))
        return (first[:, :3], block.extend(cache, x[:, 3:])[0]), block(x)

    pieces, whole = run(block)
    assert_close(np.concatenate(pieces, 1), whole)


def test_a_block_of_plain_arguments_equals_the_one_that_a_config_builds():
    model, ids = (
        tiny_model(QWEN3_5, num_hidden_layers=1, full_attention_interval=1),
        token_ids(1, 9),
    )
    options = {"num_key_heads": 2, "head_dim": 16, "full_attention": True, "rope_theta": 100.0}
    block = random_layer(Qwen3NextBlock, 32, 48, num_heads=4, **options)
    nnx.update(block, nnx.state(model.model.layers[0]))

    @jax.jit
    def run(model, block):
        embed = model.model.embed_tokens
        return embed.attend(model.model.norm(block(embed(ids)))), model(ids)

    assert_close(*run(model, block))


def test_an_odd_rotary_width_is_named():
    with pytest.raises(ValueError, match="rotary_dim is 3; it needs to be even, from 2 to 8"):
        random_layer(Qwen3NextBlock, 16, 8, num_heads=2, full_attention=True, rotary_dim=3)
