"""Compiles the trainer's and the generator's own steps for an absent card."""

import collections
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import brojax
from benchmarks.cost import floors
from benchmarks.cost.hlo import launches
from benchmarks.cost.models import CACHED, batch_for
from brojax._catalogue import absent_mesh, planning_for
from brojax.generation._decoder import compiled_extend
from brojax.pallas._launch import size_in_bytes
from brojax.training._rehearsal import Rehearsal
from brojax.training._step import Learner

_PART = re.compile(
    r"\b(vision_tower|image_encoder|mask_decoder|self_attention|delta_net|experts|mlp|head)\b"
)
_QUICKLY = {"xla_gpu_disable_gpuasm_optimizations": True}  # It changes no launch.


class Step(NamedTuple):
    parts: dict  # The launches of each. `other` has the embedding, the norms and the residuals.
    floors: dict
    peak: int
    least_peak: int  # The weights, with their gradients and moments or with the cache.
    graphs: list | None = None  # What the host starts: `CommandBuffer` is one CUDA graph.


def train_step(subject, card):
    """With AdamW on float32 weights, and no block rematerialised."""
    mesh = absent_mesh(card)
    with planning_for(mesh):
        model, optimizer = subject.build("float32"), brojax.optim.adamw(1e-5)
        options = {"loss_fn": None, "trainable": nnx.Param, "clip_norm": 1.0, "remat": False}
        step = Rehearsal(Learner(model, optimizer, mesh=mesh, **options))
        gradients, update, peak = step.compile(batch_for(model), options=_QUICKLY)
    parts = by_part(gradients) | {"update": [x for part in update for x in launches(part)]}
    return Step(parts, floors.of_training(model), peak, 4 * size_in_bytes(model))


def decode_step(subject, card):
    """One token of one sequence, on bfloat16 weights. None for a model that does not decode."""
    mesh, model = absent_mesh(card), subject.build("bfloat16")
    if not isinstance(model, brojax.models.LanguageModel):
        return None
    cache = jax.eval_shape(lambda model: model.init_cache(1, CACHED), model)
    weights, structure = jax.tree.flatten(model)
    inputs = {"input_ids": jax.ShapeDtypeStruct((1, 1), jnp.int32)}
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
        (weights, cache, inputs),
    )
    with jax.default_device(mesh.devices.flat[0]), tempfile.TemporaryDirectory() as folder:
        lowered = compiled_extend().lower(structure, *operands)
        program = lowered.compile(_QUICKLY | {"xla_dump_to": folder})
        (thunks,) = Path(folder).glob("*_extend*thunk_sequence_after_thunk_passes.txt")
        graphs = re.findall(r"^\d+: k(\w+)", thunks.read_text(), re.MULTILINE)
    needs, held = program.memory_analysis(), size_in_bytes((model, cache))
    peak = held + needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
    return Step(by_part([program]), floors.of_decoding(model, cache), peak, held, graphs)


def by_part(programs):
    parts = collections.defaultdict(list)
    for program in programs:
        for launch in launches(program):
            parts[(_PART.search(launch.scope) or [None, "other"])[1]].append(launch)
    return dict(parts)
