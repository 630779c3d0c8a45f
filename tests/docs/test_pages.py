"""The README and docs/ against the product. docs/architecture.md says how a page is run."""

import ast
import re
from inspect import Parameter
from pathlib import Path

import huggingface_hub.constants
import jax
import pytest
import typer

import brojax
from brojax import cli
from brojax.models._pretrained import Pretrained
from tests.docs.pages import PAGES, ROOT, blocks, commands, is_concrete, prose, signature
from tests.docs.stand_ins import supply

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def small_world(tmp_path, monkeypatch):
    """An empty folder, no hub, and two steps for any run that trains a stand-in."""
    train = brojax.train

    def train_briefly(model, *data, steps, **options):
        steps = min(steps, 2) if isinstance(model, Pretrained) else steps
        return train(model, *data, steps=steps, **options)

    monkeypatch.setattr(brojax, "train", train_briefly)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


def run_command(arguments):
    if "--mesh" in arguments:
        arguments[arguments.index("--mesh") + 1] = f"fsdp={jax.device_count()}"
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert not stop.value.code, f"brojax {' '.join(arguments)}"


@pytest.mark.slow
@pytest.mark.usefixtures("small_world")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(b.language == "python" or commands(b) for b in blocks(page))],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, capsys):
    to_run = [block for block in blocks(page) if "not-run" not in block.options]
    for block in to_run:
        for option in block.options:
            Path(option.removeprefix("title=")).write_text(block.code, encoding="utf-8")
    # The README repeats commands of the other pages, where they run.
    others = PAGES[1:] if page == PAGES[0] else []
    repeated = [line for other in others for block in blocks(other) for line in commands(block)]
    supply("".join(block.code for block in to_run), Path.cwd())

    names = {"__name__": "__main__"}
    for block in to_run:
        for arguments in commands(block):
            if is_concrete(arguments) and arguments not in repeated:
                run_command(arguments)
        if block.language == "python":
            exec(compile("\n" * block.line + block.code, page, "exec"), names)
            printed = capsys.readouterr().out.splitlines()
            for line in re.findall(r"# Prints (.*)", block.code):
                assert line in printed


@each_page
def test_commands_have_the_flags_that_are_shown(page):
    known = typer.main.get_command(cli._app).commands
    for name, *arguments in (arguments for block in blocks(page) for arguments in commands(block)):
        flags = {flag for p in known[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= flags | {"--help"}


def public(dotted_name):
    """What `linear`, `nn.Linear` or `brojax.nn.Linear` names, or None."""
    *prefix, name = dotted_name.removeprefix("brojax.").split(".")
    for module in brojax, brojax.ops, brojax.nn, brojax.optim, brojax.models:
        if prefix in ([], module.__name__.split(".")[1:]) and name in module.__all__:
            return getattr(module, name)
    assert not dotted_name.startswith("brojax."), f"there is no {dotted_name}"
    return None


def calls(page):
    """Yield the function, its arguments as written, and whether it heads a row of a table."""
    unrun = [b.code for b in blocks(page) if b.language == "python" and "not-run" in b.options]
    for node in ast.walk(ast.parse("\n".join(unrun))):
        if isinstance(node, ast.Call) and (function := public(ast.unparse(node.func))):
            yield function, [ast.unparse(x) for x in (*node.args, *node.keywords)], False
    text = prose(page)
    for found in re.finditer(r"`([\w.]+)\(([^`]*)\)`", text):
        if function := public(found[1]):
            flat = re.sub(r"\(.*\)|\[.*\]", "_", found[2])
            before = text[: found.start()].rpartition("\n")[2]
            yield function, re.split(r",\s*", flat), before.count("|") == 1


@each_page
def test_signatures_are_the_real_ones(page):
    for function, arguments, is_signature in calls(page):
        real = signature(function).parameters
        for place, argument in enumerate(arguments):
            name, _, value = argument.partition("=")
            where = f"{name} of {function.__name__}"
            if is_signature and name not in ("", "*", "..."):
                assert name in real, where
                assert (real[name].kind == Parameter.KEYWORD_ONLY) == ("*" in arguments[:place]), (
                    where
                )
                assert not value or ast.literal_eval(value) == real[name].default, where
            else:
                assert not value or name in real, where


@each_page
def test_links_and_scripts_exist(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / target if target else page
        assert file.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", prose(file).lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    for script in re.findall(r"\bexamples/\w+\.py", page.read_text(encoding="utf-8")):
        assert (ROOT / script).exists()
