import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.recipes.idx_files import NAMES, first_digits, write_folder
from tilewright.recipes.launch import train
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.settings import Engine


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "[bold]digits[" / "bold] :smile:", first_digits(train=40, test=10))


@pytest.mark.parametrize("engine", Engine)
def test_json_is_one_object_that_reflects_every_option(tilewright, folder, engine):
    options = "--epochs 2 --batch-size 16 --lr 0.02 --momentum 0.5 --seed 7 --device cpu --memory-format contiguous"
    status, out, err = tilewright("train", "mnist", "--data", folder, "--engine", engine, "--json", *options.split())
    chosen = {"epochs": 2, "batch_size": 16, "lr": 0.02, "momentum": 0.5, "seed": 7, "device": "cpu"}
    expected = train(MnistSettings(data=folder, engine=engine, memory_format="contiguous", **chosen))
    document = json.loads(out)
    assert (status, err) == (0, "")
    assert (document["losses"], document["accuracy"]) == (expected.losses, expected.metrics["accuracy"])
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


def test_the_columns_are_printed_first_and_last_and_names_stay_text(tilewright, tmp_path):
    data, run = tmp_path / "log\x1b[2J.csv", tmp_path / "run\x1b[2J"
    data.write_text("click,ad,user\n" + "".join(f"{n % 2},{n % 5},{n % 7}\n" for n in range(100)))
    options = ("--engine", "torch", "--epochs", 1, "--checkpoint", run, "--resume")
    status, out, err = tilewright("train", "recsys", "--data", data, *options)
    columns = "user = column 3 'user', item = column 2 'ad', rating = column 1 'click'"
    assert status == 0 and columns in out and columns in err.splitlines()[0]
    assert "\x1b" not in out + err and out.count(r"\x1b[2J") == err.count(r"\x1b[2J") == 2


def test_a_file_in_place_of_the_checkpoint_folder_is_refused(tilewright, folder):
    file = folder / NAMES[0]
    outcome = tilewright("train", "mnist", "--data", folder, "--checkpoint", file)
    assert outcome == (1, "", f"tilewright: cannot keep a checkpoint in {file}: it is not a folder\n")


def test_a_model_too_large_for_memory_gives_advice(tilewright):
    status, out, err = tilewright("train", "transformer", "--device", "cpu", "--dim", 2**50)
    assert (status, out) == (1, "")
    assert err.startswith("tilewright: out of memory; try a smaller model")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--epochs", "0", "epochs must be at least 1, not 0"),
        ("--batch-size", "-4", "--batch-size must be at least 1, not -4"),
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


@pytest.mark.slow
def test_compile_without_a_cxx_compiler_says_what_to_install(folder, tmp_path):
    command = "-m tilewright train mnist --engine torch --device cpu --compile --data"
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    run = subprocess.run([sys.executable, *command.split(), folder], env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert run.stderr.endswith("tilewright: --compile needs a C++ compiler on a CPU; install g++, or name one in CXX\n")


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--resume", "--resume needs --checkpoint DIR"),
        ("--eval-only", "--eval-only needs --checkpoint DIR"),
        ("--checkpoint-every 5", "--checkpoint-every needs --checkpoint DIR"),
        ("--checkpoint run --checkpoint-every 0", "--checkpoint-every must be at least 1, not 0"),
        ("--checkpoint run --eval-only --resume", "leave out --resume"),
    ],
)
def test_checkpoint_options_that_do_not_go_together_are_a_usage_error(tilewright, options, message):
    status, out, err = tilewright("train", "mnist", *options.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_run_says_what_it_does_with_its_checkpoint(tilewright, folder):
    run = folder / "[red]run"
    command = ("train", "mnist", "--data", folder, "--engine", "torch", "--checkpoint", run)
    first = tilewright(*command, "--resume")
    assert first.err.startswith(f"no checkpoint in {run} yet; starting afresh\nepoch 1/4")
    assert f"Checkpoint     {run} (" in first.out
    refused = tilewright(*command)
    assert (refused.status, refused.out) == (1, "")
    assert refused.err.startswith(f"tilewright: {run} already holds a checkpoint")
    assert tilewright(*command, "--resume").err == f"the run in {run} has finished; testing its weights\n"
    heading, accuracy = tilewright(*command, "--eval-only").out.splitlines()
    assert heading.startswith("Tested the weights of step 4 with torch") and accuracy in first.out
    assert json.loads(tilewright(*command, "--eval-only", "--json").out)["samples_per_second"] is None


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, 2])
def test_a_run_that_is_killed_and_resumed_ends_bit_identical(tilewright, folder, tmp_path, nproc):
    options = f"train mnist --device cpu --epochs 30 --batch-size 16 --lr 0.002 --nproc {nproc} --data".split()
    resuming = [*options, folder, "--checkpoint", tmp_path / "run", "--resume"]
    # With a save at every step, the kill is likely to fall inside one.
    command = [sys.executable, "-m", "tilewright", *resuming, "--checkpoint-every", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("epoch 2/") for line in process.stderr)
        process.kill()
        # Every rank holds this pipe, so it closes only when all have ended.
        process.stderr.read()
    status, out, err = tilewright(*resuming, "--json")
    resumed, unbroken = json.loads(out), json.loads(tilewright(*options, folder, "--json").out)
    assert status == 0 and 6 <= resumed["loaded_steps"] < 90
    assert err.endswith(f"after step {resumed['loaded_steps']} of 90\n")
    assert (resumed["weight_digests"], resumed["losses"]) == (unbroken["weight_digests"], unbroken["losses"])
