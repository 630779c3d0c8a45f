"""`generate`'s options and files of prompts, and `chat`."""

import io
import json
import re
import shutil
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import brojax
from brojax.generation._decoder import Decoder
from tests.cli.finetuning import command
from tests.tiny import BYTE_VOCABULARY, CHAT_TEMPLATE, write_chat_checkpoint
from tests.tiny_hybrids import QWEN3_5, with_long_memories

NEW = ["--max-new-tokens", 12]
THINKING = CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking %}Hm.{% endif %}"
DRAWS = {"temperature": 0.8, "min_p": 0.1, "repetition_penalty": 1.4, "presence_penalty": 0.7}
FLAGS = [word for name, x in DRAWS.items() for word in ("--" + name.replace("_", "-"), x)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def printed(capsys):
    def printed(*arguments):
        assert command(*arguments) is None
        return capsys.readouterr().out

    return printed


def answer(model, processor, *turns, seed=0, **options):
    """What the function `generate` says to the whole conversation."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
    options = {"max_new_tokens": 12, "key": jax.random.key(seed), "processor": processor} | options
    ids = brojax.generate(model, model.prepare(**processor(messages=messages)), **options)
    return processor.decode(ids[0])


def load(folder, **options):
    return brojax.load(folder), brojax.load_processor(folder, **options)


def type_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()), newline="\n"))


def test_the_checkpoints_sampling_applies_on_request_and_flags_win(copy, printed):
    stated = DRAWS | {"do_sample": True, "temperature": 3.0}
    (copy / "generation_config.json").write_text(json.dumps(stated))
    asking, loaded = ["generate", copy, "Q", *NEW, "--seed", 5], load(copy)
    drawn, greedy = answer(*loaded, "Q", seed=5, **DRAWS) + "\n", answer(*loaded, "Q") + "\n"
    assert printed(*asking) == greedy != drawn
    assert printed(*asking, *FLAGS) == drawn
    assert printed(*asking, "--checkpoint-sampling", "--temperature", 0.8) == drawn
    off = ["--temperature", 0, "--repetition-penalty", 1, "--presence-penalty", 0]
    assert printed(*asking, "--checkpoint-sampling", *off) == greedy  # Though they are defaults.


def test_a_stop_string_is_not_printed(folder, printed):
    whole = printed("generate", folder, "Q", "--max-new-tokens", 60)
    stop = re.findall("[!-~]{2}", whole[2:])[0]
    flags = ["--max-new-tokens", 60, "--stop", "never", f"--stop={stop}"]
    assert printed("generate", folder, "Q", *flags) == whole.partition(stop)[0] + "\n"


def test_a_file_is_answered_in_its_own_order(folder, tmp_path, printed):
    (model, processor), questions = load(folder), ["One?", "And a longer é?", "3"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    rows = [{"prompt": questions[0], "completion": "x"}, {"messages": chats[1]}, questions[2]]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stops = list("abcdefghijklmnop")
    flags = [*NEW, "--temperature", 2, "--samples", 2, "--slots", 2]
    lines = printed("generate", folder, "--prompts", file, *flags, *(f"--stop={s}" for s in stops))

    batches = [model.prepare(**processor(messages=chat)) for chat in chats]
    options = {"temperature": 2.0, "samples": 2, "slots": 2, "key": jax.random.key(0)}
    new = brojax.generate(
        model, batches, max_new_tokens=12, stop_strings=stops, details=True, **options
    )
    lengths, stopped = new.lengths.tolist(), new.stopped.tolist()
    assert lengths != sorted(lengths)
    assert set(stopped) == {False, True}
    assert list(map(json.loads, lines.splitlines())) == [
        {"index": i // 2, "sample": i % 2, "text": re.split("[a-p]", text)[0]}
        | {"tokens": lengths[i], "stopped": stopped[i]}
        for i, text in enumerate(processor.decode(new.ids))
    ]
    file.write_text(f'"Q"\n"{"x" * 600}"')
    assert "prompts.jsonl, line 2: a prompt of 619" in command(
        "generate", folder, "--prompts", file
    )


def test_an_adapter_brings_its_tokens_and_its_template(folder, tmp_path, printed):
    model, processor = load(folder, chat_template="<new>" + CHAT_TEMPLATE)
    processor._add_tokens(["<new>"])
    brojax.add_lora(model, rank=2, rngs=nnx.Rngs(0), targets="v_proj")
    brojax.grow_vocabulary(model, processor)
    factor = model.model.layers[0].self_attn.v_proj.lora_b
    factor.set_value(jax.device_put(np.ones(factor.shape, "f4")))
    brojax.save_lora(model, tmp_path / "adapter", processor=processor)
    model.eval()
    asking = ["generate", folder, "Q", *NEW]
    expected = answer(model, processor, "Q") + "\n"
    assert printed(*asking, "--adapter", tmp_path / "adapter") == expected != printed(*asking)
    assert "holds a run; its adapter is" in command(*asking, "--adapter", tmp_path)


def test_the_thinking_switch(copy, printed):
    asking = ["generate", copy, "Q", *NEW]
    assert "--no-thinking needs a chat template that reads" in command(*asking, "--no-thinking")
    plain = printed(*asking)
    (copy / "chat_template.jinja").write_text(THINKING)
    thought = answer(*load(copy, chat_template_kwargs={"enable_thinking": True}), "Q") + "\n"
    assert printed(*asking, "--thinking") == thought != plain
    assert printed(*asking, "--no-thinking") == plain
    off = "--chat-template-kwargs", '{"enable_thinking": false}'
    assert "contradicts" in command(*asking, "--thinking", *off)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either PROMPT or --prompts"),
        (["Q", "--prompts", "a.jsonl"], "either PROMPT or --prompts"),
        (["--prompts", "a.jsonl", "--image", "a.png"], "images in each row"),
        (["Q", "--samples", 2], "--samples needs a --temperature"),
        (["Q", "--stop", ""], "--stop needs a text"),
        (["Q", "--repetition-penalty", 0], "repetition_penalty is 0"),
        (["Q", "--thinking", "--no-chat"], "--thinking needs a chat template"),
        (["Q", "--revision", "main"], "only a hub id can have a revision"),
    ],
)
def test_generate_refuses(folder, capsys, arguments, message):
    assert message in f"{command('generate', folder, *arguments)} {capsys.readouterr().err}"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    config = QWEN3_5 | {"vocab_size": BYTE_VOCABULARY, "max_position_embeddings": 2048}
    folder = write_chat_checkpoint(tmp_path_factory.mktemp("hybrid"), **config)
    brojax.save(with_long_memories(brojax.load(folder)), folder)
    return folder


@pytest.mark.parametrize(
    ("template", "last_turn", "keeps"),
    [
        (THINKING, "Why?", True),  # The history lacks the "Hm." that each reply followed.
        ("{{ messages | length }}" + THINKING, "Why?", False),
        (THINKING, "Why? " * 200, False),
    ],
    ids=["thinking is dropped", "the start is rewritten", "the cache grows"],
)
def test_chat_says_what_generate_says(hybrid, printed, monkeypatch, template, last_turn, keeps):
    (hybrid / "chat_template.jinja").write_text(template)
    loaded, turns = load(hybrid, chat_template_kwargs={"enable_thinking": True}), []
    for question in "A first question, in more than one piece.", "é", last_turn:
        turns += [question, answer(*loaded, *turns, question, seed=1, **DRAWS)]
    fed, feed = [], Decoder.feed
    monkeypatch.setattr(Decoder, "feed", lambda *a: fed.extend(a[2]["input_ids"][0]) or feed(*a))
    type_in(monkeypatch, "\ufeff" + "\r\n\r\n".join(turns[::2]))
    replies = printed("chat", hybrid, *NEW, *FLAGS, "--seed", 1, "--thinking")
    assert replies == "".join(reply + "\n" for reply in turns[1::2])
    assert (loaded[1].decode(fed).count("A first question") == 1) == keeps


@pytest.mark.parametrize(("call", "tokens"), [(1, 0), (2, 0), (7, 4)])
def test_ctrl_c_stops_only_the_reply(folder, printed, monkeypatch, call, tokens):
    """While the question is read, or the reply's opening, or the reply is made."""
    loaded, calls, extend = load(folder), iter(range(1, 99)), Decoder.extend
    cut = answer(*loaded, "Q", max_new_tokens=tokens)
    expected = f"{cut}\n{answer(*loaded, 'Q', cut, 'R')}\n"

    def interrupted(*arguments):
        rows = extend(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return rows

    monkeypatch.setattr(Decoder, "extend", interrupted)
    type_in(monkeypatch, "Q\nR\n")
    assert printed("chat", folder, *NEW) == expected


def test_chat_says_when_the_context_is_full(folder, capsys, monkeypatch):
    type_in(monkeypatch, "x" * 490 + "\nMore\n")
    assert "context of 512 is full" in command("chat", folder)
    assert "cut short by the full context of 512" in capsys.readouterr().err
    type_in(monkeypatch, "x" * 600 + "\nQ\n")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)  # There, only that turn is dropped.
    assert command("chat", folder, *NEW) is None
    out, err = capsys.readouterr()
    assert "is full" in err
    assert out == answer(*load(folder), "Q") + "\n"


def test_chat_needs_a_template(copy):
    (copy / "chat_template.jinja").unlink()
    assert "has no chat template" in command("chat", copy)
