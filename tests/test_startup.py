"""The command starts without torch, and a program that imports the library gets all of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = Path(sys.executable).with_name("tilewright")


@pytest.fixture
def without_torch(tmp_path):
    """Runs Python in `tmp_path`, where importing torch ends the process."""
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("start", "arguments", "status", "mention"),
    [
        ([SCRIPT], "--version", 0, "tilewright "),
        ([SCRIPT], "train mnist --epochs 0", 2, "at least 1"),
        (["-m", "tilewright"], "train mnist --help", 0, "--epochs"),
        (["-u", "-mtilewright"], "bench --wrong", 2, "--wrong"),
    ],
)
def test_help_and_usage_errors_need_no_torch(without_torch, start, arguments, status, mention):
    finished = without_torch(*start, *arguments.split())
    assert finished.returncode == status, finished.stderr
    assert mention in finished.stdout + finished.stderr


@pytest.mark.parametrize("start", [["-c", "import tilewright"], ["-m", "program"], ["program/__init__.py"]])
def test_any_other_program_imports_the_whole_library(without_torch, tmp_path, start):
    (tmp_path / "program").mkdir()
    (tmp_path / "program/__init__.py").write_text("import tilewright")
    assert without_torch(*start, "tilewright").stderr == "torch was imported\n"


def test_a_script_with_the_name_of_the_command_finds_the_library(without_torch, tmp_path):
    (tmp_path / "tilewright").write_text("import tilewright as tw; print(hasattr(tw, 'absent')); tw.ops")
    finished = without_torch("tilewright")
    assert (finished.stdout, finished.stderr) == ("False\n", "torch was imported\n")
