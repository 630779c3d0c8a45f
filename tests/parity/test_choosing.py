"""The repetition penalty and min-p, against transformers' logits processors."""

import jax
import numpy as np
import pytest
import torch
import transformers

import brojax
from tests.tiny import tiny_model, token_ids

pytestmark = pytest.mark.parity


@pytest.mark.parametrize(("penalty", "min_p"), [(1.8, 0.0), (0.6, 0.3)])
def test_each_token_is_drawn_from_the_scores_that_transformers_gives(penalty, min_p):
    model, prompts, key = tiny_model(num_hidden_layers=1), token_ids(16, 20), jax.random.key(0)
    options = {"temperature": 1.5, "top_k": 30, "min_p": min_p, "repetition_penalty": penalty}
    batch = model.prepare(input_ids=prompts)
    new = np.asarray(brojax.generate(model, batch, max_new_tokens=12, key=key, **options))

    ids = np.concatenate([prompts, new], 1)
    logits = torch.tensor(np.array(jax.jit(lambda model, ids: model(ids))(model, ids)))
    process = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(30),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    for step in range(12):
        scores = process(torch.tensor(ids[:, : 20 + step]), logits[:, 19 + step])
        expected = jax.random.categorical(jax.random.fold_in(key, step), scores.numpy())
        np.testing.assert_array_equal(new[:, step], expected)
