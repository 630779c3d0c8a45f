"""The example's port of GPT-2, against transformers and PEFT."""

import runpy
import sys

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import brojax
from tests.models.ported import EXAMPLE, TINY_GPT2
from tests.parity.support import assert_same_logits_and_gradients, randomised
from tests.support import assert_close
from tests.tiny import token_ids
from tests.training.changes import nudge
from tests.training.toy import randomise_adapters

pytestmark = pytest.mark.parity

IDS = token_ids(2, 9)
ours = jax.jit(lambda model, ids=IDS: model(ids))


def theirs(model, ids=IDS):
    return model.eval()(torch.tensor(ids)).logits.detach().numpy()


def write(folder, **changes):
    model = randomised(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY_GPT2 | changes))
    )
    model.save_pretrained(folder)
    return model


def test_the_example_on_real_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    reference = AutoModelForCausalLM.from_pretrained(names["MODEL"])
    tokenizer = AutoTokenizer.from_pretrained(names["MODEL"])
    prompt = tokenizer(names["PROMPT"], return_tensors="pt")
    ids = reference.generate(**prompt, max_new_tokens=20, do_sample=False).numpy()
    assert capsys.readouterr().out == tokenizer.decode(ids[0]) + "\n"
    expected = theirs(reference, ids)
    np.testing.assert_allclose(ours(names["model"], ids), expected, atol=1e-3, rtol=0)
    brojax.save(names["model"], tmp_path)
    np.testing.assert_array_equal(
        theirs(AutoModelForCausalLM.from_pretrained(tmp_path), ids), expected
    )


def test_logits_and_gradients_of_random_weights(tmp_path):
    reference = write(tmp_path, tie_word_embeddings=False)
    arrays = {"input_ids": IDS, "attention_mask": np.int32(np.arange(9) < [[9], [5]])}
    assert_same_logits_and_gradients(brojax.load(tmp_path), reference, arrays, tmp_path)


@pytest.mark.parametrize("targets", [None, "v_proj"])
def test_peft_reads_the_adapters_of_fused_and_transposed_layers(tmp_path, targets):
    reference, model = write(tmp_path), brojax.load(tmp_path)
    brojax.add_lora(model, rank=2, alpha=3, rngs=nnx.Rngs(0), targets=targets)
    if targets:
        brojax.add_lora(model, rank=3, alpha=1, rngs=nnx.Rngs(0), targets="0.attn.q_proj")
        nudge(model.h[1].attn.q_proj)
        nudge(model.h[1].up)
    brojax.save_lora(randomise_adapters(model), tmp_path / "adapter")
    assert_close(
        ours(model), theirs(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"))
    )


def test_an_adapter_that_peft_trained_loads(tmp_path):
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", fan_in_fan_out=True)
    reference = randomised(peft.get_peft_model(write(tmp_path), settings))
    reference.save_pretrained(tmp_path / "adapter")
    expected = theirs(reference)
    reference.unload().save_pretrained(tmp_path)
    brojax.load_lora(model := brojax.load(tmp_path), tmp_path / "adapter")
    assert_close(ours(model), expected)
