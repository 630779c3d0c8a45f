"""transformers asks a tuned model as it was taught, and sizes a video's frames as brojax does."""

import itertools

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

import brojax
from brojax.models._settings import Settings
from brojax.models.qwen_vl._vision_config import VisionConfig
from brojax.vision._image_budget import frame_size
from tests.data.support import BASE, END, TEMPLATES, chat, write_base_tokenizer
from tests.tiny import tiny_model

pytestmark = pytest.mark.parity


def test_a_tuned_base_model_writes_its_reply_and_stops(tmp_path):
    model = tiny_model(BASE)
    processor = brojax.load_processor(
        write_base_tokenizer(tmp_path / "tokenizer", None),
        chat_template=TEMPLATES["may think"],
        chat_template_kwargs={"enable_thinking": False},
    )
    rows = [{"messages": chat("Name a tree.", "Rowan.")}]
    data = brojax.load_dataset(rows, processor, model, seq_len=48, batch_size=1)
    brojax.train(model, data, optimizer=brojax.optim.adam(2e-2), steps=40, progress=False)
    brojax.save(model, tmp_path / "tuned")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    inputs = tokenizer.apply_chat_template(
        chat("Name a tree."), add_generation_prompt=True, return_tensors="pt"
    )
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    ids = reference.generate(**inputs, max_new_tokens=16, do_sample=False)
    assert tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]) == f"Rowan.{END}"


def test_the_size_of_a_videos_frames():
    config = VisionConfig.read(Settings({}), "qwen3_vl", 3584)
    settings = Settings({"size": {"shortest_edge": 16384, "longest_edge": 25165824}})
    sides = 7, 48, 333, 1080, 1400
    for frames, width, height in itertools.product((2, 3, 64, 701), sides, sides):
        expected = smart_resize(frames, height, width, 2, 32, 16384, 25165824)
        assert frame_size((width, height), frames, settings, config) == expected[::-1]
