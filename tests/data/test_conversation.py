"""A reply's targets are what follows the prompt of `generate`, through the token that stops it."""

import datetime
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import brojax
from brojax.data import _template
from brojax.generation._stopping import default_stop_ids
from tests.data.support import END, TEMPLATES, chat, documents, outline, write_base_tokenizer

EOS = "<|endoftext|>"


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return brojax.load_processor(write_base_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def model():
    return outline()


@pytest.fixture(scope="module")
def load(processor, model):
    def load(rows, template="plain", **options):
        processor.tokenizer.chat_template = TEMPLATES.get(template, template)
        return brojax.load_dataset(
            rows, processor, model, **{"seq_len": 512} | options, batch_size=1
        )

    return load


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "é", "user", "assistant"]), max_size=4).map(
    "".join
)
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
EXCHANGES = st.tuples(
    st.sampled_from(["user", "user", "tool"]),
    WORDS,
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": WORDS},
        optional={
            "reasoning_content": st.just("hm"),
            "tool_calls": st.just([CALL]),
            "weight": st.just(0),
        },
    ),
)


def written(template, reply, thinking):
    """What each template has the model write, worked out from the reply alone."""
    call = '<call>f{"x": 1}</call>' * ("tool_calls" in reply)
    answer, thought = reply["content"] + call, reply.get("reasoning_content", "")
    after_opening = f"{thought}\n</think>\n\n{answer}"
    text = {
        "may think": answer if thinking is False else f"<think>\n{after_opening}",
        "thinks": after_opening,
        "thinks if asked": after_opening if thinking else answer,
        "never writes a thought": after_opening,
        "dated": reply["content"].strip() + call,
        "moves the system message": f" {answer}",
    }.get(template, answer)
    return text + (EOS if template == "ends with no token" else END)


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=25)
@given(
    exchanges=st.lists(EXCHANGES, min_size=1, max_size=7),
    has_system=st.booleans(),
    thinking=st.sampled_from([None, True, False]),
)
def test_the_targets_follow_the_prompt_up_to_the_stop(
    load, processor, model, template, exchanges, has_system, thinking
):
    messages = [{"role": "developer", "content": "S"}] * has_system
    for number, (role, question, reply) in enumerate(exchanges):
        messages += [{"role": role if number else "user", "content": question}, dict(reply)]
    messages[-1].pop("weight", None)
    variables = {} if thinking is None else {"enable_thinking": thinking}
    data = load([{"messages": messages, "chat_template_kwargs": variables}], template)
    stops = default_stop_ids(model)

    learnt = []
    for batch in data:
        for segment in range(batch["segment_ids"].max() + 1):
            ids, labels = (
                batch[k][batch["segment_ids"] == segment] for k in ("input_ids", "labels")
            )
            edges = np.flatnonzero(np.diff(labels >= 0, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2):
                assert np.isin(ids[start:end], stops).nonzero()[0].tolist() == [end - start - 1]
                learnt.append((ids[:start].tolist(), processor.tokenizer.decode(ids[start:end])))

    expected = []
    for index, reply in enumerate(messages):
        if reply["role"] == "assistant" and "weight" not in reply:
            prompt = processor(messages=messages[:index], chat_template_kwargs=variables)
            expected.append((prompt["input_ids"][0].tolist(), written(template, reply, thinking)))
    assert sorted(learnt) == sorted(expected)


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("may think", "<think>hm</think>4", "[<think>\nhm\n</think>\n\n4"),
        ("may think", "4", "[<think>\n\n</think>\n\n4"),
        ("thinks", "4", "<think>\n[\n</think>\n\n4"),
        ("thinks if asked", "4", "<think>\n\n</think>\n\n[4"),
        ("never writes a thought", "<think>hm</think>4", "<think>\n[hm\n</think>\n\n4"),
    ],
)
def test_a_thought_is_learnt_or_sent(load, template, reply, expected):
    data = load([{"messages": chat("Q", reply)}], template)
    assert documents(data) == [f"|user\nQ{END}\n|assistant\n{expected}{END}]"]
    assert len(data.summary.splitlines()) == 1


ASKED = f"<s><|im_start|>user\nQ{END}\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a"}, f"<s>[a{EOS}]"),
        ({"text": f"<s>a{EOS}"}, f"<s>[a{EOS}]"),
        ({"text": f"<s>a{EOS}\n"}, f"<s>[a{EOS}\n]"),
        ({"prompt": ASKED, "completion": "A"}, f"{ASKED}[A{END}]"),
        ({"prompt": ASKED, "completion": f"A{END}\n"}, f"{ASKED}[A{END}]"),
        ({"prompt": "Q", "completion": f"A{END}\n"}, f"{ASKED}[A{END}]"),
        ({"prompt": "Q", "completion": f"A{EOS}"}, f"{ASKED}[A{END}]"),
    ],
)
def test_special_tokens_are_added_once(load, processor, row, expected):
    data = load([row], "{{ bos_token }}" + TEMPLATES["plain"])
    assert documents(data) == [expected.replace("<|im_start|>", "|")]
    ids = processor(["a", "<s>a"])["input_ids"]
    assert [processor.tokenizer.decode(row) for row in ids] == ["<s>a"] * 2


def test_a_prompt_is_known_as_templated_before_any_turn_has_ended(load):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}ENDING{% endfor %}".replace(
        "ENDING", "{{ ' [go]' if m.role == 'user' else eos_token }}"
    )
    rows = [{"prompt": prompt, "completion": "A"} for prompt in ("Q", "<s>Q [go]")]
    assert documents(load(rows, template)) == [f"<s>Q [go][A{EOS}]"] * 2


def test_a_special_token_inside_the_turn_does_not_end_it(load):
    template = TEMPLATES["plain"].replace(END, "{{ '<s>' if m.role == 'assistant' }}" + END)
    assert documents(load([{"messages": chat("Q", "A")}], template))[0].endswith(f"[A<s>{END}]")


def test_a_completion_starts_after_the_tokens_of_its_prompt(load, processor):
    data = load([{"prompt": "Q: ", "completion": "a"}], chat=False)
    assert len(processor("Q: a")["input_ids"][0]) == 4  # The space and the a are one token.
    assert documents(data) == [f"<s>Q: [a{EOS}]"]


def test_a_tool_call_that_ends_in_another_token_stops_there(load, model):
    template = TEMPLATES["plain"].replace(END, f"{{{{ '<s>' if m.tool_calls else '{END}' }}}}")
    reply = {"role": "assistant", "tool_calls": [CALL]}
    (document,) = documents(load([{"messages": [*chat("Q"), reply]}], template))
    assert document.endswith('[<call>f{"x": 1}</call><s>]')
    assert default_stop_ids(model) == [0, 2, 3]


def test_the_documents_of_one_conversation_stay_on_one_side(load):
    rows = [{"messages": chat(f"{n}?", "a", "b", "c")} for n in range(8)]
    data = load(rows, "may think", eval_fraction=0.5)
    training, held_out = ([text[6] for text in documents(d)] for d in (data, data.held_out))
    assert len(training) == len(held_out) == 8
    assert not set(training) & set(held_out)


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each text that a template writes."""
    lengths, render = [], _template.Template.render

    def counting(self, messages, *rest, **options):
        lengths.append(len(messages))
        return render(self, messages, *rest, **options)

    monkeypatch.setattr(_template.Template, "render", counting)
    return lengths


def test_turns_far_beyond_the_row_are_not_rendered_with_their_history(load, rendered):
    data = load([{"messages": chat(*["x"] * 4000)}], "may think", seq_len=64)
    assert "1 row cut to 64 tokens" in data.summary
    assert max(rendered) == 16


def test_the_work_is_linear_in_the_turns_where_a_template_only_appends(load, rendered):
    data = load([{"messages": chat(*map(str, range(40)))}])
    turns = (f"|user\n{n}{END}\n|assistant\n[{n + 1}{END}]" for n in range(0, 40, 2))
    assert documents(data) == ["\n".join(turns)]
    assert sum(rendered) < 8 * 40


def test_a_long_conversation_is_judged_by_its_whole_history(load):
    late = "{{ m.content }}{{ m.reasoning_content if loop.index > 5 }}"
    template = TEMPLATES["plain"].replace("{{ m.content }}", late)
    messages = chat(*"QA" * 6)
    messages[-1]["reasoning_content"] = "hm"
    data = load([{"messages": messages}], template)
    assert documents(data)[0].endswith(f"[Ahm{END}]")
    assert len(data.summary.splitlines()) == 1


def test_data_is_made_again_as_it_was_on_the_day_that_a_run_began(load, monkeypatch):
    def on(day):
        class Clock(datetime.datetime):
            now = staticmethod(lambda: datetime.datetime(2031, 1, day, 23, 59))

        with monkeypatch.context() as patch:
            patch.setattr(_template, "datetime", type("module", (), {"datetime": Clock}))
            rows = ({"messages": chat(f"{n}?", "a")} for n in range(4))
            return load(rows, "dated", eval_fraction=0.5)

    first, second = on(9), pickle.loads(pickle.dumps(on(10)))
    assert documents(second)[0].startswith("<s>10 Jan 2031|user")
    recorded = json.loads(json.dumps(first._date))
    for then, now in ((first, second), (first.held_out, second.held_out)):
        assert now._fingerprint != now._on(recorded)._fingerprint == then._fingerprint
        assert documents(now._on(recorded)) == documents(then)
    assert second._on("2031-01-10T08:00:00") is second
    assert load([{"messages": chat("a", "b")}])._date is None
