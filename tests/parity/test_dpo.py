import datasets
import jax
import pytest
import transformers
import trl

import brojax
from tests.parity.support import assert_same_gradients
from tests.support import assert_close
from tests.tiny import CHAT_TEMPLATE, write_byte_tokenizer, write_chat_checkpoint

pytestmark = pytest.mark.parity

SAID = [("Why?", "Because it is.", "No"), ("And then?", "Yes", "Perhaps not"), ("Hm", "a", "b")]
TEXTS = [{"prompt": p, "chosen": chosen, "rejected": rejected} for p, chosen, rejected in SAID]
CONVERSATIONS = [
    {k: [{"role": "user" if k == "prompt" else "assistant", "content": v}] for k, v in row.items()}
    for row in TEXTS
]


@pytest.mark.parametrize("rows", [TEXTS, CONVERSATIONS], ids=["texts", "conversations"])
def test_the_loss_its_metrics_and_its_gradients_are_trls(rows, tmp_path):
    folders = [write_chat_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    # TRL would also score the line break after the token on which a reply ends.
    write_byte_tokenizer(folders[0], CHAT_TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    trainer = trl.DPOTrainer(
        *map(transformers.AutoModelForCausalLM.from_pretrained, folders),
        args=trl.DPOConfig(tmp_path / "out", beta=0.3, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folders[0]),
    )
    expected = trainer.compute_loss(
        trainer.model, trainer.data_collator(list(trainer.train_dataset))
    )
    expected.backward()

    (model, reference), processor = map(brojax.load, folders), brojax.load_processor(folders[0])
    chat = rows is CONVERSATIONS
    (batch,) = brojax.load_dataset(rows, processor, model, seq_len=128, batch_size=2, chat=chat)

    def loss(model):
        (total, count), metrics = brojax.dpo_loss(model, batch, reference, beta=0.3)
        return total / count, {name: x / count for name, (x, _) in metrics.items()}

    (value, metrics), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    assert_close(value, expected.item())
    names = {"margin": "margins", "accuracy": "accuracies"}
    for name, metric in metrics.items():
        logged = trainer._metrics["eval"][
            f"rewards/{names.get(name, name.removesuffix('_reward'))}"
        ]
        assert_close(metric, *logged, 1e-4)
    assert_same_gradients(gradients, trainer.model, tmp_path)
