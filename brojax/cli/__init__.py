"""The `brojax` command. Each command imports JAX only when it runs, so that help is quick."""

import contextlib
import pkgutil
import sys

import typer

from brojax.cli._doctor import doctor
from brojax.cli._generate import generate
from brojax.cli._inspect import inspect

_app = typer.Typer(
    help="Run and fine-tune pretrained models in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (generate, inspect, doctor):
    _app.command()(_command)
for _name in ("finetune", "segment"):
    with contextlib.suppress(ImportError):
        _app.command()(pkgutil.resolve_name(f"brojax.cli._{_name}:{_name}"))


def main(arguments: list[str] | None = None) -> None:
    try:
        _app(arguments, prog_name="brojax")
    except (ValueError, OSError, NotImplementedError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
