import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.recipes.idx_files import NAMES, first_digits, write_folder
from tilewright.recipes.mnist import train_mnist
from tilewright.recipes.settings import Engine, Settings


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "[bold]digits[" / "bold] :smile:", first_digits(train=40, test=10))


@pytest.mark.parametrize("engine", Engine)
def test_json_is_one_object_that_reflects_every_option(tilewright, folder, engine):
    options = "--epochs 2 --batch-size 16 --lr 0.02 --momentum 0.5 --seed 7 --device cpu --memory-format contiguous"
    status, out, err = tilewright("train", "mnist", "--data", folder, "--engine", engine, "--json", *options.split())
    expected = train_mnist(Settings(folder, 2, 16, 0.02, 0.5, 7, "cpu", engine, "contiguous"))
    document = json.loads(out)
    assert (status, err) == (0, "")
    assert (document["losses"], document["accuracy"]) == (expected.losses, expected.accuracy)
    assert document["samples_per_second"] == pytest.approx(80 / document["seconds"])
    assert (document["settings"]["engine"], document["settings"]["memory_format"]) == (engine, "contiguous")


@pytest.mark.parametrize(("terminal", "bar"), [("0", "[####################]"), ("1", "━")])
def test_a_run_shows_progress_then_accuracy_and_speed(tilewright, folder, monkeypatch, terminal, bar):
    for name, value in {"TTY_COMPATIBLE": terminal, "TTY_INTERACTIVE": terminal, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    status, out, err = tilewright("train", "mnist", "--data", folder, "--engine", "torch")
    assert status == 0
    assert "epoch 4/4" in err and bar in err
    plain = re.sub(r"\x1b\[[0-9;]*m", "", out)
    assert re.search(r"Test accuracy +\d+\.\d\d% of 10 images\nSpeed +[\d,]+ samples/s", plain)


def test_a_truncated_file_gives_one_line_with_its_path_as_typed(tilewright, folder):
    damaged = folder / NAMES[2]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    status, out, err = tilewright("train", "mnist", "--data", folder, "--json")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"tilewright: {damaged} is truncated")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--epochs", "0", "epochs must be at least 1, not 0"),
        ("--batch-size", "-4", "batch size must be at least 1, not -4"),
        ("--lr", "nan", "lr must be a finite number"),
        ("--lr", "1e39", "lr must be a finite number"),
        ("--momentum", "1", "momentum must be at least 0 and below 1"),
        ("--seed", str(2**64), "seed must be from 0"),
        ("--nproc", "0", "nproc must be at least 1"),
        ("--engine", "[/jax]", "--engine"),
    ],
)
def test_a_wrong_option_is_a_usage_error(tilewright, option, value, message):
    status, out, err = tilewright("train", "mnist", option, value)
    assert (status, out) == (2, "")
    assert message in err


def test_compile_without_a_cxx_compiler_says_what_to_install(folder, tmp_path):
    command = "-m tilewright train mnist --engine torch --device cpu --compile --data"
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    run = subprocess.run([sys.executable, *command.split(), folder], env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert run.stderr.endswith("tilewright: --compile needs a C++ compiler on a CPU; install g++, or name one in CXX\n")


@pytest.mark.parametrize("nproc", ["1", "2"])
def test_ctrl_c_ends_every_process_without_a_traceback(folder, nproc):
    command = "-m tilewright train mnist --engine torch --device cpu --epochs 100000 --lr 0.001 --nproc"
    with subprocess.Popen(
        [sys.executable, *command.split(), nproc, "--data", folder],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A shell starts background jobs with SIGINT ignored, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        training = any(line.startswith("epoch") for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        # Every rank holds this pipe, so it closes only when all have ended.
        rest = [line for line in process.stderr if not line.startswith("epoch")]
    assert (training, process.returncode, rest) == (True, 130, ["tilewright: interrupted\n"])
