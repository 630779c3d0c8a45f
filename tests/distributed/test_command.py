"""`brojax finetune` in two real processes."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import brojax
from brojax.cli import main
from tests.distributed.processes import free_address
from tests.support import assert_close
from tests.tiny import write_chat_checkpoint
from tests.training.toy import arrays

OPTIONS = "--steps 24 --seq-len 64 --batch-size 4 --lr 0.001 --save-every 6 --eval-fraction 0.2"


def arguments(folder, out, more=""):
    paths = [folder / "model", folder / "rows.jsonl", "--out", folder / out]
    return ["finetune", *map(str, paths), *OPTIONS.split(), *more.split()]


def on_one_host(folder, out, more=""):
    with pytest.raises(SystemExit) as stop:
        main(arguments(folder, out, more))
    return stop.value.code


@contextlib.contextmanager
def on_two_hosts(folder, out, more=""):
    address = free_address()
    settings = {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    command = [sys.executable, "-m", "brojax", *arguments(folder, out, more)]
    command += ["--coordinator", address, "--num-hosts", "2", "--host-id"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for host in "01":
            process = subprocess.Popen([*command, host], env=os.environ | settings, **output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def losses(out):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(r["step"], r.get("loss", 0), r.get("eval_loss", 0)) for r in records]


@pytest.mark.slow
def test_two_hosts_train_as_one_outlive_a_kill_and_resume(tmp_path):
    write_chat_checkpoint(tmp_path / "model", num_hidden_layers=1)
    rows = [{"prompt": f"{n}?", "completion": "yes" * (n % 5)} for n in range(1, 60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert not on_one_host(tmp_path, "alone")

    with on_two_hosts(tmp_path, "two") as (first, second):
        while not (tmp_path / "two/checkpoints/6").exists():
            assert first.poll() is None, first.stdout.read()
            time.sleep(0.005)
        second.kill()
        assert "error: " in first.communicate(timeout=120)[0]
        assert first.returncode == 1
    assert not (tmp_path / "two/config.json").exists()
    shutil.copytree(tmp_path / "two", tmp_path / "then one")

    with on_two_hosts(tmp_path, "two", "--resume --mesh data=2,fsdp=2") as processes:
        said = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], said
    # XLA's transport prints on every host.
    for words in ("rows", "implementation", "resumed after", "held-out loss", "The model is in"):
        assert [words in output for output in said] == [True, False]
    assert not on_one_host(tmp_path, "then one", "--resume")

    expected = arrays(brojax.load(tmp_path / "alone"))
    for out in (tmp_path / "two", tmp_path / "then one"):
        np.testing.assert_allclose(losses(out), losses(tmp_path / "alone"), rtol=0, atol=1e-4)
        assert_close(arrays(brojax.load(out)), expected, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--num-hosts 2", "pass all three"),
        ("--coordinator 127.0.0.1 --num-hosts 2 --host-id 0", "the form HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num-hosts 2 --host-id 2", "counts from 0"),
    ],
)
def test_mistakes_are_named_before_any_host_is_called(tmp_path, options, message):
    assert message in on_one_host(tmp_path, "out", options)
