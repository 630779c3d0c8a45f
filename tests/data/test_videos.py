"""Videos, as files and as lists of frames, in prompts and in rows."""

import json
import sys
import wave

import numpy as np
import pytest
from PIL import Image

import brojax
from brojax.data._questions import read_prompts
from brojax.data._share import Share
from tests.models.qwen_vl.support import asking, picture, write_video, write_vision_checkpoint
from tests.support import assert_close

FRAMES = [picture(8, 4, seed) for seed in range(30)]
MARKER = "<|vision_start|><|video_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    write_video(folder / "clip.mov", FRAMES)
    for number, frame in enumerate(FRAMES[:4]):
        frame.save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    kinds = ("qwen2_5_vl", "qwen3_vl")
    folders = {k: write_vision_checkpoint(tmp_path_factory.mktemp(k), k) for k in kinds}
    return {kind: (brojax.load(f), brojax.load_processor(f)) for kind, f in folders.items()}


@pytest.fixture(scope="module")
def processor(loaded):
    return loaded["qwen2_5_vl"][1]


@pytest.fixture(scope="module")
def load(files, loaded):
    def load(rows, kind="qwen2_5_vl", **options):
        (files / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        model, processor = loaded[kind]
        options = {"seq_len": 256, "batch_size": 1} | options
        return brojax.load_dataset(files / "rows.jsonl", processor, model, **options)

    return load


def video(source, **fields):
    return {"type": "video", "video": source, **fields}


@pytest.mark.parametrize(
    ("fps", "indices"),
    [(None, [0, 5, 10, 15, 20, 25]), (0.1, [0, 7, 15, 22]), (99, list(range(30)))],
)
def test_a_file_is_sampled(processor, files, fps, indices):
    actual = processor(messages=asking(video(files / "clip.mov", fps=fps)))
    frames = video([FRAMES[index] for index in indices], fps=len(indices) / 3)
    assert_close(actual, processor(messages=asking(frames)), 0)


def test_qwen3_samples_to_the_last_frame_and_writes_the_files_times(loaded, files):
    processor = loaded["qwen3_vl"][1]
    actual = processor(MARKER, videos=files / "clip.mov")
    frames = [FRAMES[index] for index in (0, 6, 12, 17, 23, 29)]
    expected = processor(MARKER, videos=frames)
    assert_close(actual["pixel_values_videos"], expected["pixel_values_videos"], 0)
    text = processor.tokenizer.decode(actual["input_ids"][0])
    run = MARKER.replace("<|video_pad|>", "<|video_pad|>" * 2)
    assert text == f"<0.3 seconds>{run}<1.4 seconds>{run}<2.6 seconds>{run}"


@pytest.mark.parametrize(("name", "codec"), [("a.mov", "png"), ("a.mkv", "libx264")])
def test_a_varying_rate_is_sampled_by_the_time(processor, tmp_path, name, codec):
    """Two seconds at ten frames a second, and then one frame for each second."""
    ticks = [*range(20), *range(20, 100, 10), 98, 99]
    greys = [Image.new("RGB", (16, 16), (8 * number,) * 3) for number in range(30)]
    file = write_video(tmp_path / name, greys, codec=codec, ticks=ticks)
    actual = processor(messages=asking(video(file, fps=1.05)))
    expected = processor(MARKER, videos=[greys[n] for n in (0, 10, *range(20, 28))])
    assert actual["second_per_grid_ts"] == pytest.approx([2], 0.02)
    difference = actual["pixel_values_videos"] - expected["pixel_values_videos"]
    assert abs(difference).max() < 4 / 255 / 0.2


def test_videos_fill_the_places(processor, files):
    file = files / "clip.mov"
    expected = processor(messages=asking(video(file, fps=1), video(FRAMES[:2])))
    places = asking({"type": "video", "fps": 1}, {"type": "video"})
    for videos in ([file.as_uri(), FRAMES[:2]], (str(file), np.stack(FRAMES[:2]))):
        assert_close(processor(messages=places, videos=videos), expected, 0)
    with pytest.raises(ValueError, match="videos holds no more"):
        processor(messages=places, videos=file)
    with pytest.raises(ValueError, match="videos holds 1 more than there are places for"):
        processor("?", videos=file)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_video_taken_sideways_is_read_upright(processor, tmp_path, rotation):
    file = write_video(tmp_path / "phone.mov", FRAMES[:4], fps=2, rotation=rotation)
    upright = [np.rot90(np.asarray(frame), rotation // 90) for frame in FRAMES[:4]]
    assert_close(processor(MARKER, videos=file), processor(MARKER, videos=upright), 0)


@pytest.mark.parametrize(
    ("name", "codec"), [("a b.mp4", "libx264"), ("a:b.webm", "libvpx-vp9"), ("é.avi", "mpeg4")]
)
def test_compressed_files_give_the_same_frames(processor, tmp_path, name, codec):
    """WebM does not count its frames, and H.264 stores them out of order."""
    greys = [Image.new("RGB", (16, 16), (8 * number,) * 3) for number in range(30)]
    actual = processor(MARKER, videos=write_video(tmp_path / name, greys, codec=codec))
    expected = processor(MARKER, videos=greys[::5])
    assert actual["second_per_grid_ts"].tolist() == [1]
    half_a_frame = 4 / 255 / 0.2  # In the channel with the least deviation.
    difference = actual["pixel_values_videos"] - expected["pixel_values_videos"]
    assert abs(difference).max() < half_a_frame


STILLS = [f"{number}.png" for number in range(4)]


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("source", ["clip.mov", STILLS], ids=["file", "frames"])
def test_each_form_of_row_has_the_prompt_of_the_processor(load, loaded, files, kind, source):
    model, processor = loaded[kind]
    located = files / source if source == "clip.mov" else [files / name for name in source]
    arrays = processor(messages=asking(files / "0.png", video(located), "?"))
    expected, length = model.prepare(**arrays), arrays["input_ids"].shape[1]
    for row in (
        {"prompt": "?", "video": source, "image": "0.png"},
        {"prompt": "<image><video>?", "videos": [source], "images": ["0.png"]},
        {"prompt": asking({"image": "0.png"}, {"type": "video"}, "?"), "videos": source},
        {"messages": asking({"image": "0.png"}, video(source), "?")},
    ):
        batch = load([row | {"completion": "!"}], kind)(0)
        assert processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "!<|im_end|>"
        for name, array in expected.items():
            own = batch[name][:, :length] if array.shape[:2] == (1, length) else batch[name]
            np.testing.assert_array_equal(own, array, name)
        assert_close(read_prompts(files / "rows.jsonl", processor)[0].arrays, arrays, 0)


def test_a_pair_shows_its_video_on_both_sides(load, processor, files):
    whole = [*asking(video("clip.mov", fps=1), "?"), {"role": "assistant", "content": "a"}]
    data = load([{"messages": whole, "rejected_response": "b"}], preferences=True)
    batch = data(0)
    expected = processor(messages=asking(video(files / "clip.mov", fps=1)))["pixel_values_videos"]
    for side in (batch["is_chosen"], ~batch["is_chosen"]):
        cells = batch["_cells"][side & (batch["_cells"] >= 0)]
        pixels = batch["_pixels"].reshape(-1, 4, 24)[cells].reshape(-1, 24)
        np.testing.assert_array_equal(np.sort(pixels, None), np.sort(expected, None))
    assert data._preview().count("<|video_pad|>×4") == 2


def test_a_cut_drops_the_videos_after_it(load):
    turns = [("user", "<video>"), ("assistant", "a"), ("user", "<video>"), ("assistant", "b")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    data = load([row | {"videos": [STILLS, "clip.mov"]}], "qwen3_vl", seq_len=100)
    assert "1 row cut to 100 tokens" in data.summary
    assert (data(0)["_cells"] >= 0).sum() == 4


def test_the_fingerprint_covers_the_frames_and_their_rate(load):
    videos = [video(STILLS), video(STILLS[::-1]), video(STILLS, fps=1), video("clip.mov", fps=1)]
    rows = [{"prompt": asking(part), "completion": "!"} for part in videos]
    assert len({load([row])._fingerprint for row in rows}) == 4


def test_each_host_has_room_for_the_videos_of_any(load):
    long = {"prompt": asking(video([*STILLS] * 25)), "completion": "!"}
    data = load([long, {"prompt": "?" * 100, "completion": "!"}], seq_len=128, batch_size=2)
    one, other = (data._with_share(Share(2, (host,)))(0) for host in range(2))
    assert sorted((batch["_cells"] >= 0).sum() for batch in (one, other)) == [0, 100]
    assert {name: x.shape for name, x in one.items()} == {n: x.shape for n, x in other.items()}


@pytest.fixture(scope="module")
def broken(files):
    (files / "empty.mp4").touch()
    (files / "notes.txt").write_text("A cat.\n" * 200)
    (files / "cut.png").write_bytes((files / "0.png").read_bytes()[:80])
    FRAMES[0].save(files / "moving.webp", save_all=True, append_images=FRAMES[1:3])
    with wave.open(str(files / "sound.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    noise = [picture(32, 32, seed) for seed in range(30)]
    for name, options in {
        "cut.mp4": {},
        "cut.mkv": {},
        "web.mp4": {"movflags": "faststart"},
    }.items():
        whole = write_video(files / name, noise, codec="libx264", **options).read_bytes()
        (files / name).write_bytes(whole[: len(whole) // 2])


@pytest.mark.usefixtures("broken")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"video": "gone.mp4"}, "there is no video file gone.mp4"),
        ({"video": "empty.mp4"}, "empty.mp4 is damaged, empty or not a video"),
        ({"video": "cut.mp4"}, "cut.mp4 is damaged"),
        ({"video": "web.mp4"}, "web.mp4 is (damaged|an incomplete video)"),
        ({"video": "cut.mkv"}, "cut.mkv is an incomplete video"),
        ({"video": "sound.wav"}, "sound.wav holds no video"),
        ({"video": "notes.txt"}, "notes.txt holds no video"),
        ({"video": ["0.png", "cut.png"]}, "cut.png is a damaged or incomplete image"),
        ({"video": "https://example.invalid/a.mp4"}, "is an address"),
        ({"videos": ["moving.webp"]}, "moving.webp is an animation, in a list of frames"),
        ({"videos": [[]]}, "it needs to be a file's path, a list of images"),
        ({"prompt": "<video><video>", "video": "clip.mov"}, "lists 1 videos, and has places for 2"),
        ({"prompt": "<video>?"}, "the mark <video>, and the row has no video"),
        ({"prompt": asking(video("clip.mov", fps="2"))}, "fps is '2'"),
        ({"prompt": asking(video("clip.mov", video_end=1))}, "sets video_end"),
        ({"completion": "<video>", "video": "clip.mov"}, "a reply holds an image or a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_named(load, fields, message):
    row = {"prompt": "?", "completion": "!"}
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line 2: .*{message}"):
        load([row, row | fields])


def test_a_file_that_overflows_the_context_is_refused(files, tmp_path):
    config = write_vision_checkpoint(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 5}))
    with pytest.raises(ValueError, match="takes 6 tokens, and the model's context is 5"):
        brojax.load_processor(tmp_path)(MARKER, videos=files / "clip.mov")


def test_only_files_need_the_extra(processor, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert processor(MARKER, videos=FRAMES)["video_grid_thw"].tolist() == [[15, 2, 4]]
    with pytest.raises(ValueError, match=r"brojax\[video\]"):
        processor(MARKER, videos=files / "clip.mov")
