"""Tiny checkpoints and files, under the names that the manual uses."""

import json
import re

import brojax
from tests.models.qwen_vl.support import picture, write_vision_checkpoint
from tests.models.sam.tiny import SAM, write_masks
from tests.tiny import BYTE_VOCABULARY, LLAMA, tiny_model, write_chat_checkpoint
from tests.tiny_hybrids import QWEN3_NEXT

_ONE_LAYER = {"num_hidden_layers": 1}


def _write_chats(file):
    turns = ({"user": f"What follows {n}?", "assistant": str(n + 1)} for n in range(40))
    rows = ({"messages": [{"role": r, "content": c} for r, c in turn.items()]} for turn in turns)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_chat_model(folder, config=LLAMA):
    tokens = {"vocab_size": BYTE_VOCABULARY, "eos_token_id": 2}
    write_chat_checkpoint(
        folder, **config | tokens | _ONE_LAYER | {"max_position_embeddings": 8192}
    )


def _write_sam(folder):
    shallow = {name: SAM[name] | _ONE_LAYER for name in ("vision_config", "mask_decoder_config")}
    shallow["mask_decoder_config"] |= {"num_multimask_outputs": 1, "iou_head_depth": 2}
    brojax.save(tiny_model(SAM | shallow), folder)


# The first pattern that matches a name says how to write it.
_WRITERS = {
    r"facebook/sam-[\w-]+": _write_sam,
    r"Qwen/Qwen[\d.]+-VL[\w.-]+": write_vision_checkpoint,
    r"Qwen/Qwen3-Next[\w.-]+": lambda path: _write_chat_model(path, QWEN3_NEXT),
    r"(?:HuggingFaceTB|Qwen)/[\w.-]+": _write_chat_model,
    r"photo\.jpg": lambda path: picture(640, 480).save(path),
    r"(?:a|b|cats/1)\.(?:jpg|png)": lambda path: picture(24, 16).save(path),
    r"chats\.jsonl": _write_chats,
    r"my-data": write_masks,
}


def supply(code, folder):
    """Write what `code` names. A hub id becomes a folder of that name, which `load` prefers."""
    for pattern, write in _WRITERS.items():
        for name in re.findall(rf"(?<![\w/.]){pattern}", code):
            if not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                write(folder / name)
