import os
import re
import shutil
import subprocess
import sys

import pytest

import brojax
from brojax.cli import main
from tests.tiny import CHAT_TEMPLATE, write_chat_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_help_imports_no_jax():
    script = "import sys, brojax.cli; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_command_keeps_its_programs_in_the_users_cache(folder, tmp_path):
    command = [sys.executable, "-m", "brojax", "generate", folder, "Hi", "--max-new-tokens", "2"]
    subprocess.run(command, check=True, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert list((tmp_path / "brojax").glob("jit_*"))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "<|im_start|>user\n[b]é<|im_end|>\n<|im_start|>assistant\n"),
        (["--no-chat"], "[b]é"),
    ],
)
def test_generate_prints_the_continuation(folder, capsys, flags, text):
    assert run("generate", folder, "[b]é", "--max-new-tokens", 24, *flags) == 0
    model, processor = brojax.load(folder), brojax.load_processor(folder)
    ids = brojax.generate(model, model.prepare(**processor(text)), max_new_tokens=24)
    assert capsys.readouterr().out == processor.decode(ids[0]) + "\n"


def test_generate_sets_the_templates_variables(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ mood }}" + CHAT_TEMPLATE)
    written = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"

    def answer(*arguments):
        assert run("generate", tmp_path, *arguments, "--max-new-tokens", 12) == 0
        return capsys.readouterr().out

    flag = "--chat-template-kwargs"
    assert answer("Q", flag, '{"mood": "é"}') == answer(f"é{written}", "--no-chat") != answer("Q")
    assert answer(written) == answer("Q")  # A template is applied once.
    assert f"{flag} is not valid JSON" in run("generate", tmp_path, "Q", flag, "mood=1")
    assert "holds modo, which no chat" in run("generate", tmp_path, "Q", flag, '{"modo": 1}')


def test_generate_names_a_prompt_that_is_not_utf8(folder):
    prompt = "café".encode("latin-1").decode(errors="surrogateescape")  # As argv holds it.
    for arguments in ([prompt], [prompt, "--no-chat"], ["Q", "--system", prompt]):
        assert re.search(r"is not UTF-8 at 'caf.*iconv", run("generate", folder, *arguments))


def test_generate_refuses_a_prompt_beyond_the_context(folder):
    assert "exceed the model's context of 512" in run("generate", folder, "x" * 600)


def test_inspect_lists_the_tensors(folder, capsys):
    assert run("inspect", folder) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert '"model_type": "llama"' in printed
    assert "model.layers.N.mlp.up_proj.weight float32 [48, 32] 2 12.3 kB" in printed
    assert "21 tensors, 32,096 values" in printed


def test_an_error_is_one_line(tmp_path):
    assert run("inspect", tmp_path) == f"error: {tmp_path} has no config.json"


def test_doctor_without_a_card_says_what_runs(capsys):
    assert run("doctor") == 0
    assert "Every op runs on XLA here" in capsys.readouterr().out
