"""transformers asks a tuned model as it was taught, and picks and sizes frames as brojax does."""

import importlib.util
import itertools
import json
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import (
    Qwen3VLVideoProcessor,
    smart_resize,
)
from transformers.video_utils import load_video

import brojax
from brojax.models._settings import Settings
from brojax.models.qwen_vl._vision_config import VisionConfig
from brojax.vision._image_budget import frame_size
from tests.data.support import BASE, END, TEMPLATES, chat, write_base_tokenizer
from tests.models.qwen_vl.support import (
    PREPROCESSOR,
    asking,
    picture,
    write_video,
    write_vision_checkpoint,
)
from tests.support import assert_close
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


@pytest.fixture(scope="module")
def video_processors():
    """Choosing frames and cutting them up need no torchvision, which these modules import."""
    spec = importlib.util.find_spec("transformers.models.qwen2_vl.video_processing_qwen2_vl")
    names = ("", ".transforms", ".transforms.v2", ".transforms.v2.functional")
    with mock.patch.dict(sys.modules, {f"torchvision{name}": mock.Mock() for name in names}):
        older = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(older)
    return {"qwen2_5_vl": older.Qwen2VLVideoProcessor, "qwen3_vl": Qwen3VLVideoProcessor}


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("frames", "rate", "settings"),
    [(97, 13, {}), (5, 30, {}), (61, 7, {"fps": 3, "max_frames": 11}), (40, 9, {"num_frames": 7})],
)
def test_the_arrays_of_a_video_file(video_processors, tmp_path, model_type, frames, rate, settings):
    folder, reference = write_vision_checkpoint(tmp_path, model_type), video_processors[model_type]
    own = json.dumps(PREPROCESSOR | settings)
    (folder / "video_preprocessor_config.json").write_text(own)
    pictures = [picture(8, 4, seed) for seed in range(frames)]
    file = write_video(tmp_path / "clip.mp4", pictures, rate, "libx264")
    processor = brojax.load_processor(folder)
    arrays = processor(messages=asking({"video": file}))

    usual = {"fps": 2, "num_frames": None, "min_frames": 4, "max_frames": 768}
    theirs = types.SimpleNamespace(**usual | settings, temporal_patch_size=2)

    def sample(metadata, **_):
        return np.asarray(reference.sample_frames(theirs, metadata, num_frames=theirs.num_frames))

    video, metadata = load_video(str(file), backend="pyav", sample_indices_fn=sample)
    video = (video / 255 - PREPROCESSOR["image_mean"]) / PREPROCESSOR["image_std"]
    video = torch.tensor(video).permute(0, 3, 1, 2)[None].contiguous()
    patches, *grid = reference.patchify(theirs, video, 2, 2, 2)
    assert arrays["video_grid_thw"].tolist() == [grid]
    assert_close(arrays["pixel_values_videos"], patches[0].numpy())
    if model_type == "qwen3_vl":
        times = Qwen3VLProcessor._calculate_timestamps(None, metadata.frames_indices, metadata.fps)
        stamps = "".join(f"<{time:.1f} seconds>" for time in times)
        assert stamps in processor.decode(arrays["input_ids"][0])
    else:
        assert_close(arrays["second_per_grid_ts"], np.array([2 / metadata.sampled_fps]))
