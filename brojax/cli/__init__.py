"""The `brojax` command. Each command imports JAX only when it runs, so that help is quick."""

import gc
import sys

import typer

from brojax.cli._doctor import doctor
from brojax.cli._finetune import finetune
from brojax.cli._generate import generate
from brojax.cli._inspect import inspect
from brojax.cli._runtime import USERS_ERRORS
from brojax.cli._segment import segment

_app = typer.Typer(
    help="Run and fine-tune pretrained models in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (finetune, generate, segment, inspect, doctor):
    _app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects, and free few.
    try:
        _app(arguments, prog_name="brojax")
    except USERS_ERRORS as error:
        sys.exit(f"error: {error}")
