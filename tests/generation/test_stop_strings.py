"""With one token for each byte, every string and most characters lie across tokens."""

import pytest

import brojax
from brojax.generation._stopping import Ending, Stops
from brojax.generation._text import ReplyText
from tests.tiny import write_chat_checkpoint


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = write_chat_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)
    return brojax.load(folder), brojax.load_processor(folder)


@pytest.mark.parametrize(
    ("strings", "read", "shown"),
    [
        (["ab"], "aaab", "aa"),
        (["aab!", "日本"], "aaab 日 é日本", "aaab 日 é"),
        (["é日", " é日"], "aaab 日 é日", "aaab 日"),
        (["<|im_start|>"], "aaab 日 é日本<|im_start|>", "aaab 日 é日本"),
        (["語?"], "aaab 日 é日本<|im_start|>語<|im_end|>", "aaab 日 é日本語"),
    ],
)
def test_a_row_ends_with_the_token_that_completes_a_string(loaded, strings, read, shown):
    model, processor = loaded
    stops = Stops(model, None, strings, processor)
    ending, reply = Ending(stops), ReplyText(processor, stops.ids, strings)
    ids = processor.tokenizer.encode("aaab 日 é日本<|im_start|>語<|im_end|>.")
    ids = ids[: next(i for i, token in enumerate(ids) if ending.is_reached_by(token)) + 1]
    assert processor.tokenizer.decode(ids) == read
    assert "".join(map(reply.add, ids)) + reply.finish() == shown


def test_generate_finds_a_string_with_the_models_own_tokenizer(loaded):
    model, processor = loaded
    batch, options = model.prepare(**processor("Hi")), {"max_new_tokens": 40, "stop_ids": ()}
    (ids,) = brojax.generate(model, batch, **options).tolist()
    pairs = {end: processor.decode(ids[end - 2 : end]) for end in range(4, 40)}
    end, string = next((i, text) for i, text in pairs.items() if len(text) == 2 and text.isascii())
    result = brojax.generate(model, batch, **options, stop_strings=string, details=True)
    assert result.ids.tolist() == [ids[:end] + [0] * (40 - end)]
    assert (result.lengths.tolist(), result.stopped.tolist()) == ([end], [True])
