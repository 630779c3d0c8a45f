import copy
import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx

import brojax
from brojax.adapters import load_lora, merge_lora, save_lora
from brojax.data import load_dataset
from tests.models.qwen_vl.support import CONFIGS, prompts
from tests.models.sam.tiny import pixels, tiny_sam
from tests.parity.support import as_torch, randomised
from tests.support import assert_close
from tests.tiny import LLAMA, tiny_model, token_ids, write_chat_checkpoint
from tests.tiny_hybrids import QWEN3_NEXT
from tests.training.toy import randomise_adapters

pytestmark = pytest.mark.parity


def test_transformers_computes_the_held_out_loss_from_the_saved_folder(tmp_path):
    folder, out = write_chat_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "out"
    model, processor = brojax.load(folder), brojax.load_processor(folder)
    rows = [{"prompt": f"{n}?", "completion": "yes" * (1 + n % 3)} for n in range(30)]
    data = load_dataset(rows, processor, model, seq_len=64, batch_size=2, eval_fraction=0.2)
    options = {"optimizer": brojax.optim.adam(0.01), "steps": 8, "progress": False}
    records = brojax.train(model, data, eval_data=data.held_out, **options)
    brojax.save(model, out)

    reference, total, count = transformers.AutoModelForCausalLM.from_pretrained(out), 0, 0
    for batch in data.held_out:
        for row, number in {(r, n) for (r, _), n in np.ndenumerate(batch["segment_ids"]) if n >= 0}:
            own = batch["segment_ids"][row] == number
            alone = as_torch(
                {name: batch[name][row, own][None] for name in ("input_ids", "labels")}
            )
            targets = int((alone["labels"] != -100).sum())
            total, count = total + targets * reference(**alone).loss.item(), count + targets
    assert records[-1]["eval_loss"] == pytest.approx(total / count, rel=1e-5)
    assert records[-1]["eval_loss"] < records[0]["eval_loss"]


TEXT = {"input_ids": token_ids(2, 9)}
FAMILIES = {
    "llama": (LLAMA | {"num_hidden_layers": 1}, "AutoModelForCausalLM", TEXT),
    "qwen3_next": (QWEN3_NEXT, "AutoModelForCausalLM", TEXT),
    "qwen2_5_vl": (CONFIGS["qwen2_5_vl"], "AutoModelForImageTextToText", prompts([2, (4, 6), 3])),
    "sam": (None, "SamModel", {"pixel_values": pixels(1), "input_points": np.ones((1, 1, 1, 2))}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_pass_between_brojax_and_peft(family, tmp_path):
    config, loader, arrays = FAMILIES[family]
    arrays = {k: v.astype("f4") if v.dtype == np.float64 else v for k, v in arrays.items()}
    model = tiny_sam() if family == "sam" else tiny_model(copy.deepcopy(config))
    brojax.save(model, tmp_path)
    base = getattr(transformers, loader).from_pretrained(tmp_path)
    call = jax.jit(lambda model, batch: model(**batch))

    def assert_same_outputs(reference):
        ours, theirs = call(model, model.prepare(**arrays)), reference(**as_torch(arrays))
        ours, theirs = (
            (ours.pred_masks, theirs.pred_masks) if family == "sam" else (ours, theirs.logits)
        )
        assert_close(ours, theirs.detach().numpy(), 1e-4)

    brojax.add_lora(model, rank=2, alpha=3, rngs=nnx.Rngs(0))
    save_lora(randomise_adapters(model), tmp_path / "ours")
    reference = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "ours")
    assert_same_outputs(reference)

    names = json.loads((tmp_path / "ours/adapter_config.json").read_text())["target_modules"]
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=names[::2], use_rslora=True, rank_pattern={names[0]: 1}
    )
    reference = peft.get_peft_model(base, settings)
    randomised(torch.nn.ParameterList(p for p in reference.parameters() if p.requires_grad))
    reference.save_pretrained(tmp_path / "theirs")
    load_lora(model, tmp_path / "theirs")
    merge_lora(model)
    assert_same_outputs(reference.eval())
