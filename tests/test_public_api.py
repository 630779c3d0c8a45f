"""Pins the public surface, which every later release must keep.

After adding to it, run `python -m tests.test_public_api` to rewrite public_api.txt. In that file's
diff, a name or an argument that goes, moves or changes its default is a break.
"""

import inspect
from pathlib import Path

import typer
from flax import nnx

import brojax
from brojax import cli
from brojax.data._dataset import Dataset
from brojax.data._processor import TextProcessor
from brojax.models import LanguageModel, Pretrained
from brojax.models.sam._model import Sam, SamOutput
from brojax.vision._qwen_processor import VisionProcessor
from brojax.vision._sam_processor import SamProcessor

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = brojax, brojax.ops, brojax.nn, brojax.optim, brojax.models
# Users are handed these, and neither import nor build them.
RETURNED = LanguageModel, Sam, SamOutput, TextProcessor, VisionProcessor, SamProcessor, Dataset
OPTIONAL_SIZES = "num_heads", "window", "shared_features", "condition_features"


class Shown(str):
    __repr__ = str.__str__


def parameters(function):
    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and callable(default):
            name = getattr(default, "__name__", "init")
            default = Shown("<initializer>" if name == "init" else name)
        return parameter.replace(annotation=parameter.empty, default=default)

    found = inspect.signature(function).parameters.values()
    return inspect.Signature([bare(parameter) for parameter in found if parameter.name != "self"])


def members(prefix, cls):
    if issubclass(cls, tuple):
        yield f"{prefix}: {', '.join(cls._fields)}"
    for name, member in inspect.getmembers(cls):
        is_public = name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
        if is_public and inspect.isfunction(member):
            yield f"{prefix}.{name}{parameters(member)}"
        elif is_public and not issubclass(cls, tuple):
            yield f"{prefix}.{name}"


def weight_names(cls, adapt=lambda model: None):
    """These are the keys in a file from `save_weights`, which must open in every release."""
    wanted = inspect.signature(cls.__init__).parameters.values()
    sizes = {p.name: 32 for p in wanted if p.default is p.empty and p.name not in ("self", "rngs")}
    sizes |= {p.name: 2 for p in wanted if p.name in OPTIONAL_SIZES}

    def build():
        model = nnx.Sequential(cls(**sizes, rngs=nnx.Rngs(0)))
        adapt(model)
        return model.layers[0]

    paths = nnx.to_flat_state(nnx.state(nnx.eval_shape(build))).paths
    return " ".join(".".join(map(str, path)) for path in paths)


def as_int8_with_lora(model):
    brojax.quantize(model)
    brojax.add_lora(model, rank=1, rngs=nnx.Rngs(0))


def surface():
    for module in MODULES:
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield f"{path}{parameters(value)}"
            elif inspect.isclass(value):
                if not issubclass(value, tuple):
                    yield f"{path}{parameters(value.__init__)}"
                if issubclass(value, nnx.Module) and not issubclass(value, Pretrained):
                    yield f"{path} holds {weight_names(value)}"
                yield from members(path, value)
            else:
                assert value in MODULES, path
    yield f"An adapted int8 Linear holds {weight_names(brojax.nn.Linear, as_int8_with_lora)}"
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    program = typer.main.get_command(cli._app)
    yield from (f"brojax {' '.join(flag.opts)}" for flag in program.params)
    for name, command in program.commands.items():
        for flag in command.params:
            default = "required" if flag.required else f"= {flag.default}"
            yield f"brojax {name} {' '.join(flag.opts + flag.secondary_opts)} {default}"
        if not command.params:
            yield f"brojax {name}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(line + "\n" for line in surface()))
