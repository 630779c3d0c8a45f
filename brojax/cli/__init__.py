"""The `brojax` command. Each command imports JAX only when it runs, so that help is quick."""

import gc
import io
import sys
import warnings
from typing import Annotated

import typer

from brojax.cli._chat import chat
from brojax.cli._doctor import doctor
from brojax.cli._errors import explain
from brojax.cli._evaluate import evaluate
from brojax.cli._finetune import finetune
from brojax.cli._generate import generate
from brojax.cli._inspect import inspect
from brojax.cli._segment import segment

_app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (finetune, evaluate, generate, chat, segment, inspect, doctor):
    _app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"brojax {version('brojax')}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run and fine-tune pretrained models in JAX."""


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects, and free few.
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe takes few characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The cache only saves time, and on a full disk JAX would warn for each program.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _app(arguments, prog_name="brojax")
    except Exception as error:
        if (line := explain(error, next(iter(arguments), None))) is None:
            raise
        sys.exit(line)
