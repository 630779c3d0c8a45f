"""All that a row says is learnt as it was meant, or is refused, or is counted in the summary."""

import datetime
import json

import numpy as np
import pytest

import brojax
from tests.data.support import END, TEMPLATES, chat, documents, outline, write_base_tokenizer
from tests.tiny import CHAT_TEMPLATE


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_base_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    processor, model = brojax.load_processor(folder), outline()

    def load(rows, template="plain", *, as_file=True):
        if as_file:
            text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
            (rows := folder / "rows.jsonl").write_text(text)
        processor.tokenizer.chat_template = TEMPLATES.get(template, template)
        return brojax.load_dataset(rows, processor, model, seq_len=512, batch_size=1)

    return load


def said(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def shared(*turns):
    return [{"from": who, "value": what} for who, what in zip(turns[::2], turns[1::2], strict=True)]


def notes(data):
    return [line.partition(" (first")[0] for line in data.summary.splitlines()[1:]]


QA = f"|user\nQ{END}\n|assistant\n[A{END}]"
LAMP = {"name": "set_lamp", "arguments": {"level": 3}}
AS_TEXT = {"name": "set_lamp", "arguments": '{"level": 3}'}
ANTHROPIC = {"type": "tool_use", "name": "set_lamp", "input": {"level": 3}}
TAGGED = f"<tool_call>\n{json.dumps(LAMP)}\n</tool_call>"
CALLED = '<call>set_lamp{"level": 3}</call>'


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (said("assistant", tool_calls=[{"type": "function", "function": LAMP}]), "tool"),
        (said("assistant", tool_calls=[{"id": "1", "function": AS_TEXT}]), "ipython"),
        (said("assistant", tool_calls=[LAMP]), "tool"),
        (said("assistant", "", tool_calls=json.dumps([AS_TEXT])), "tool"),
        (said("assistant", function_call=AS_TEXT), "function"),
        (said("assistant", [{"type": "tool_call", "value": json.dumps(LAMP)}]), "tool"),
        (said("tool_call", json.dumps(AS_TEXT)), "tool_response"),
        (*shared("function_call", json.dumps(LAMP)), "observation"),
        (*shared("function_call", TAGGED), "observation"),
        (said("function_call", {"name": "set_lamp", "parameters": {"level": 3}}), "tool"),
    ],
)
def test_each_form_of_a_tool_call_is_written_in_the_templates_own(load, call, result):
    data = load([{"messages": [*chat("Q"), call, said(result, {"ok": 1}), said("gpt", "A")]}])
    assert documents(data) == [
        f'|user\nQ{END}\n|assistant\n[{CALLED}{END}]\n|tool\n{{"ok": 1}}{END}\n|assistant\n[A{END}]'
    ]
    assert notes(data) == []


@pytest.mark.parametrize(
    "turns",
    [
        [said("assistant", "Ok", tool_calls=[LAMP, LAMP], reasoning="hm")],
        [said("assistant", "<think>hm</think>Ok"), *[said("tool_call", json.dumps(LAMP))] * 2],
        shared("gpt", "<think>hm</think>Ok", "function_call", json.dumps([LAMP, LAMP])),
        shared("function_call", "<think>hm</think>Ok\n" + 2 * TAGGED),
        [said("assistant", "Ok", tool_calls=[LAMP, ANTHROPIC], reasoning="hm", thinking="hm")],
        [said("assistant", [{"type": "thinking", "thinking": "hm"}, "Ok"], tool_calls=[LAMP] * 2)],
    ],
)
def test_a_thought_words_and_calls_are_one_reply(load, turns):
    (document,) = documents(load([{"messages": chat("Q") + turns}], "may think"))
    assert document.endswith(f"|assistant\n[<think>\nhm\n</think>\n\nOk{CALLED * 2}{END}]")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tools": '[{"type": "function", "function": {"name": "f"}}]'},
        {"tools": ['{"type": "function", "function": {"name": "f"}}']},
        {"functions": [{"name": "f"}]},
    ],
)
def test_each_form_of_the_tools(load, fields):
    expected = '[{"type": "function", "function": {"name": "f"}}]' + QA
    assert documents(load([{"messages": chat("Q", "A")} | fields])) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat("S", "Q", "A", first="developer")}, f"|system\nS{END}\n{QA}"),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, f"|system\nS{END}\n{QA}"),
        ({"prompt": "Q", "input": "x", "completion": "A"}, QA.replace("Q", "Q\n\nx")),
        ({"messages": chat("Q"), "completion": "A"}, QA),
        ({"messages": chat([{"type": "text", "value": "Q"}], "A")}, QA),
        ({"messages": chat([{"type": "input_text", "text": "Q"}], "A")}, QA),
        ({"messages": json.dumps(chat("Q", "A"))}, QA),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, QA),
        ({"conversation": [{"assistant": "A", "human": "Q"}]}, QA),
        ({"conversation": [{"system": "", "input": "Q", "output": "A"}] * 2}, f"{QA}\n{QA}"),
        ({"prompt": "Q", "completion": "A", "data": []}, QA),
        ({"query": "Q", "response": "A", "label": True, "audios": []}, QA),
        ({"messages": [], "prompt": "Q", "completion": "A", "text": ""}, QA),
        ({"prompt": "Q", "completion": 4}, QA.replace("[A", "[4")),
        ({"instruction": "Q", "output": 0}, QA.replace("[A", "[0")),
        ({"messages": [*chat("Q"), said("assistant", refusal="A", tool_calls=[])]}, QA),
        ({"messages": [said("user", "Q", loss_weight=0), said("assistant", "A", weight=1.0)]}, QA),
        ({"messages": chat("<image></image>", "A")}, QA.replace("Q", "<image></image>")),
        ({"data": [{"prompt": "Q", "completion": "A"}]}, QA),
        ({"conversations": [{"messages": chat("Q", "A")}]}, QA),
    ],
)
def test_a_row_is_read_whole(load, row, expected):
    data = load([row])
    assert documents(data) == [expected]
    assert notes(data) == []


def test_a_number_keeps_its_digits(load):
    assert documents(load('{"prompt": "Q", "completion": 4.50}')) == [QA.replace("[A", "[4.50")]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"training": False}]
)
def test_a_reply_that_is_marked_has_no_target(load, mark):
    messages = chat("Q", "A", "Q", "A")
    messages[1] |= mark
    assert documents(load([{"messages": messages}])) == [QA.replace("[A", "A")[:-1] + "\n" + QA]


@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": False}, {"weight": 0}])
def test_a_row_that_is_marked_has_no_target(load, mark):
    data = load([{"prompt": "Q", "completion": "bad"} | mark, {"prompt": "Q", "completion": "A"}])
    assert documents(data) == [QA]
    assert notes(data) == ["1 row left out, being marked as not to be learnt"]


def answered(**fields):
    return {"messages": [*chat("Q"), said("assistant", **{"content": "A"} | fields)]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (answered() | {"audios": ["a.wav"]}, "the row has audio"),
        ({"messages": chat([{"type": "input_audio"}], "A")}, "a part of the type 'input_audio'"),
        ({"messages": chat("<image>Q", "A")}, "the mark <image>, and the row has no image"),
        ({"prompt": "Q\n<audio>", "completion": "A"}, "the mark <audio>"),
        (answered(content={"text": "A", "mood": "calm"}), "content of message 2 .* to be text"),
        (answered(weight="0"), "message 2 has the weight '0'; it needs to be 0 or 1"),
        (answered(weight=0.5), "message 2 has the weight 0.5"),
        (answered() | {"weight": 0.5}, "the row has the weight 0.5"),
        (answered() | {"label": "False"}, "write false, without quotes"),
        ({"conversations": chat("Q", "A", "Q"), "chosen": "a", "rejected": "b"}, "is a pair"),
        ({"prompt": "Q", "chosen": "a", "rejected": "b"}, "the first row is an ordinary one"),
        (answered(function_call={"name": "f", "arguments": "{level: 3}"}), "not valid JSON"),
        (answered(function_call={"name": "f", "arguments": "[3]"}), "it needs an object"),
        (answered(tool_calls=[{"name": "f", "argument": {"x": 1}}]), "has argument, and nothing"),
        ({"prompt": f"<|im_start|>Q{END}", "completion": "A", "system": "S"}, "no system message"),
        (answered(tool_calls=[{"name": ""}]), "it needs a name and arguments"),
        (answered(tool_calls=[{"arguments": {}}]), "it needs a name and arguments"),
        ({"conversations": shared("human", "Q", "function_call", "f(3)")}, "not valid JSON"),
        ({"messages": chat([{"type": "text"}], "A")}, 'a text part with nothing under "text"'),
        (answered() | {"tools": "[" * 100_000}, "tools is nested too deeply"),
        (answered() | {"tools": '{"a":' * 3000 + "1" + "}" * 3000}, "nested too deeply"),
        (answered() | {"tools": "lamp"}, "tools is 'lamp', which is not valid JSON"),
        ({"train": [answered()], "test": [answered()]}, "rows under both train and test"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_learnt_as_meant_is_refused(load, row, message):
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line 2: .*{message}"):
        load([answered(), row])


ONE_CALL = TEMPLATES["plain"].replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
NAME_ALONE = TEMPLATES["plain"].replace("{{ c.function.arguments | tojson }}", "")
CALL_ALONE = TEMPLATES["plain"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_takes_the_arguments_as_text_gets_json(load, written):
    template = TEMPLATES["plain"].replace("c.function.arguments | tojson", written)
    data = load([answered(content="", tool_calls=[call]) for call in (LAMP, AS_TEXT)], template)
    assert documents(data) == [QA.replace("[A", f"[{CALLED}")] * 2


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, ONE_CALL, NAME_ALONE])
def test_calls_that_the_template_leaves_out_are_refused(load, template):
    with pytest.raises(ValueError, match="tool_calls, which this model's chat template leaves"):
        load([answered(tool_calls=[LAMP, LAMP])], template)


@pytest.mark.parametrize(
    ("template", "row", "note"),
    [
        (CHAT_TEMPLATE, answered() | {"tools": [{"name": "f"}]}, "tools that the chat template"),
        ("plain", answered(reasoning_content="A"), "reasoning that the chat template leaves out"),
        ("thinks if asked", answered(content="<think>hm</think>A"), '"enable_thinking": true'),
        (CALL_ALONE, answered(content="set", tool_calls=[LAMP]), "words in a reply that"),
        ("may think", answered(content="Hi <think>hm</think>A"), "leaves out or alters"),
        ("skips roles", answered() | {"system": "user"}, "a message of the role system that"),
        ("skips roles", {"messages": chat("x", "Q", "A", first="tool")}, "of the role tool that"),
        ("plain", answered(content=f"A{END}B"), f"learnt only up to the {END} in it"),
        ("plain", {"messages": chat("Q", "A", "Thanks")}, "ending in a message with no reply"),
        ("plain", {"messages": chat("Is <image> a tag?", "A")}, "which is taken as text"),
        ("plain", {"messages": chat("Explain <video>", "A")}, "which is taken as text"),
        ("plain", {"messages": [*chat("Q", "A"), said("gpt", "B")]}, "follows no question"),
        ("plain", answered(tool_calls=[LAMP | {"arguments": {"x": END}}]), "learnt only up to"),
        ("ends with no token", answered(), "with <|endoftext|> after each reply"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_does_not_reach_the_tokens_is_counted(load, template, row, note):
    (line,) = load([row, row], template).summary.splitlines()[1:]
    assert line.startswith("2 rows ")
    assert note in line
    assert line.endswith("rows.jsonl, line 1)")


def test_the_summary_names_the_fields_that_are_ignored(load):
    rows = [
        answered(name="Al") | {"id": 1, "completion": "B", "empty": ""},
        {"messages": chat("S", "Q", "A", first="system"), "system": "T", "id": 2, "label": 0},
        {"text": "a", "id": 3, "loss": 2.5, "\x1b[2J": 1},
        answered() | {"chat_template_kwargs": {"thinking": True}},
    ]
    others = "completion", "messages.name", "system", "label", "loss", r"\x1b[2j"
    names = ", ".join(f"{name} (1 row)" for name in (*others, "chat_template_kwargs.thinking"))
    assert notes(load(rows)) == [f"ignored fields: id (3 rows), {names}"]
    assert notes(load([{"system": "S", "data": [answered()]}])) == [
        "ignored fields: system (1 row)"
    ]
    assert notes(load([answered() | {"shots": [answered()]}])) == ["ignored fields: shots (1 row)"]
    assert notes(load([answered(name="Al")], CHAT_TEMPLATE.replace("m.role", "m.name"))) == []


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": "Add 1 to it", "input": "1", "completion": "2"}, "input"),
        (
            {"messages": chat([{"type": "thinking", "thinking": "hm"}, "Q"], "A")},
            "messages.reasoning_content",
        ),
        (answered() | {"functions": ["main", "parse"]}, "functions"),
        (answered(content=[{"type": "text", "text": "A", "loss": 0}]), "messages.content.loss"),
        (answered(tool_calls=[LAMP | {"why": "dark"}]), "messages.tool_calls.why"),
    ],
)
def test_a_field_that_is_not_used_is_named_wherever_it_stands(load, row, name):
    assert notes(load([row])) == [f"ignored fields: {name} (1 row)"]


@pytest.mark.parametrize("written", ["m.content", "m.content | tojson"])
def test_a_tools_result_is_the_same_json_in_training_and_in_a_prompt(load, written):
    template = TEMPLATES["plain"].replace(
        "{{ m.content }}", f"{{{{ {written} if m.role == 'tool' else m.content }}}}"
    )
    asked = [*chat("Q"), said("tool", {"lit": True})]
    data = load([{"messages": [*asked, said("gpt", "A")]}], template)
    prompt = f'|user\nQ{END}\n|tool\n{{"lit": true}}{END}\n|assistant\n'
    assert documents(data) == [f"{prompt}[A{END}]"]
    sent = data._processor.tokenizer.decode(data._processor(messages=asked)["input_ids"][0])
    assert sent == prompt.replace("\n|", "\n<|im_start|>").replace("|user", "<|im_start|>user")


def test_rows_from_a_table_mean_the_same_as_rows_from_a_file(load):
    def row(arguments, properties, **filled):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [said("user", "Q", **filled), said("assistant", tool_calls=[call])]
        return {"messages": messages, "tools": [{"name": "f", "properties": properties}]}

    expected = documents(load([row({"a": 1}, {"a": {}})]))
    filled = row({"a": 1, "b": None}, {"a": {}, "b": None}, tool_calls=None)
    assert documents(load([filled])) == expected
    assert documents(load([row({"a": 1}, {"a": {}, "b": None})])) == expected
    for as_file in (True, False):
        (text,) = documents(load([row({"b": None}, {"b": {"default": None}})], as_file=as_file))
        assert text.count("null") == 2

    filled = row({"a": np.array(1), "b": None}, {"a": {}})
    filled |= {"messages": np.array(filled["messages"]), "system": np.nan, "label": np.True_}
    data = load(iter([filled, filled | {"label": np.False_}]), as_file=False)
    assert documents(data) == expected
    assert notes(data) == [
        "2 rows with null arguments in a call, which are taken for the gaps of a table",
        "1 row left out, being marked as not to be learnt",
    ]
    with pytest.raises(ValueError, match=r"row 0: the tool call of message 2 holds datetime\.date"):
        load([row({"a": datetime.date(2031, 1, 9)}, {})], as_file=False)


def test_integers_outlast_the_gaps_in_a_column_of_pandas(load):
    class Frame:
        itertuples = None

        def to_dict(self, _):
            return [{"prompt": "Q", "completion": x, "text": np.nan} for x in (4.0, 4.5)]

    expected = [QA.replace("[A", f"[{number}") for number in ("4.5", "4")]
    assert documents(load(Frame(), as_file=False)) == expected


def test_the_preview_shows_the_first_rows_and_each_new_kind(load):
    rows = [{"text": "a\x1b"}, *[answered()] * 4, answered(content="", tool_calls=[LAMP])]
    blocks = load(rows, as_file=False)._preview().split("\n\n")
    asked = f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n"
    assert blocks[1:] == [
        "--- row 0 (4 tokens)\n<s>⟦a\\x1b<|endoftext|>⟧",
        f"--- row 1 (22 tokens)\n{asked}⟦A{END}⟧",
        f"--- row 2 (22 tokens)\n{asked}⟦A{END}⟧",
        f"--- row 5 ({21 + len(CALLED)} tokens)\n{asked}⟦{CALLED}{END}⟧",
    ]
