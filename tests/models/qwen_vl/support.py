"""Tiny configs of each generation of Qwen-VL, and prompts with images and videos in them."""

import copy
import json

import numpy as np
from PIL import Image

import brojax
from tests.tiny import BYTE_VOCABULARY, CHAT_TEMPLATE, tiny_model, write_byte_tokenizer

IMAGE, VIDEO = 96, 97
PATCH_VALUES = 3 * 2 * 2 * 2

_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
# A small theta makes every rotary pair turn within a short prompt.
_TEXT = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 10.0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_QWEN2 = _TOKENS | _TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_INTERLEAVED = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [4, 2, 2]}
_QWEN3_TEXT = _TEXT | {"head_dim": 16, "rope_parameters": _INTERLEAVED}
_HYBRID_TEXT = _QWEN3_TEXT | {
    "rope_parameters": _INTERLEAVED | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2}
_LATER_TOWER = _TOWER | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
_QWEN3_TOWER = _LATER_TOWER | {"num_position_embeddings": 25}
_WINDOWS = {"window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 3}

CONFIGS = {
    name: {"model_type": name, **config}
    for name, config in {
        "qwen2_vl": _QWEN2
        | {"vision_config": _TOWER | {"embed_dim": 16, "hidden_size": 32, "mlp_ratio": 2}},
        "qwen2_5_vl": _QWEN2
        | {"tie_word_embeddings": True, "vision_config": _LATER_TOWER | _WINDOWS},
        "qwen3_vl": _TOKENS
        | {
            "text_config": _QWEN3_TEXT,
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        },
        "qwen3_vl_moe": _TOKENS
        | {
            "text_config": _QWEN3_TEXT | _EXPERTS | {"moe_intermediate_size": 12},
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
        },
        "qwen3_5": _TOKENS
        | {"tie_word_embeddings": True, "text_config": _HYBRID_TEXT, "vision_config": _QWEN3_TOWER},
        "qwen3_5_moe": _TOKENS
        | {"text_config": _HYBRID_TEXT | _EXPERTS, "vision_config": _QWEN3_TOWER},
    }.items()
}


def prompts(*rows, left=(), timestamps=False, seed=0):
    """A processor's arrays. A row lists counts of text tokens, images and videos.

    An image is `(rows, columns)` in patches, and a video `(frames, rows, columns)`. The rows whose
    numbers are in `left` are padded on the left.
    """
    rng, grids = np.random.default_rng(seed), {IMAGE: [], VIDEO: []}

    def tokens(part):
        if isinstance(part, int):
            return list(rng.integers(3, IMAGE, part))
        kind, grid = (IMAGE, (1, *part)) if len(part) == 2 else (VIDEO, part)
        grids[kind].append(grid)
        stamp = [5] if timestamps and kind == VIDEO else []
        return (stamp + [kind] * (grid[1] * grid[2] // 4)) * grid[0]

    rows = [[token for part in row for token in tokens(part)] for row in rows]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for number, row in enumerate(rows):
        ids[number, slice(-len(row), None) if number in left else slice(len(row))] = row
    arrays = {
        "input_ids": ids,
        "attention_mask": (ids > 0).astype(np.int64),
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
    }
    for kind, pixels, name in (
        (IMAGE, "pixel_values", "image"),
        (VIDEO, "pixel_values_videos", "video"),
    ):
        if grids[kind]:
            arrays[f"{name}_grid_thw"] = np.array(grids[kind])
            patches = np.prod(grids[kind], axis=1).sum()
            arrays[pixels] = rng.standard_normal((patches, PATCH_VALUES), np.float32)
    return arrays


VISION_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
VISION_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}",
)
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 2,
    "min_pixels": 16,
    "max_pixels": 1024,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.25, 0.5],
}


def write_vision_checkpoint(folder, model_type="qwen2_5_vl"):
    """A tiny model with a byte tokenizer, a chat template and an image processor's settings."""
    config = copy.deepcopy(CONFIGS[model_type])
    config |= {"image_token_id": BYTE_VOCABULARY, "video_token_id": BYTE_VOCABULARY + 1}
    text = {"vocab_size": BYTE_VOCABULARY + len(VISION_TOKENS), "eos_token_id": 2}
    config.get("text_config", config).update(text)
    brojax.save(tiny_model(config), folder)
    write_byte_tokenizer(folder, VISION_TEMPLATE, VISION_TOKENS)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")
    )


def asking(*parts):
    """A user's turn. A string is text, a dict is a part as it is, and anything else an image."""

    def as_part(part):
        kind = "text" if isinstance(part, str) else "image"
        return part if isinstance(part, dict) else {"type": kind, kind: part}

    return [{"role": "user", "content": [as_part(part) for part in parts]}]


def write_video(file, frames, fps=10, codec="png", rotation=0, ticks=None, **options):
    """The default codec loses nothing, and needs a .mov file. `ticks` are the times, in frames."""
    import av

    with av.open(str(file), "w", options=options) as container:
        stream = container.add_stream(codec, rate=fps)
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].size
        encoder.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        frames = list(map(av.VideoFrame.from_image, frames))
        for frame, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame.pts = tick
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file
