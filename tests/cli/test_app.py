import errno
import importlib
import signal
import subprocess
import sys
import time
from importlib.metadata import entry_points
from unittest.mock import Mock

import pytest

from tilewright import __version__
from tilewright.cli import main, train_command


def test_the_script_and_the_module_are_one_command(tilewright):
    (script,) = entry_points(group="console_scripts", name="tilewright")
    assert script.load() is main
    as_module = subprocess.check_output([sys.executable, "-m", "tilewright", "--version"], text=True)
    assert as_module == tilewright("--version").out == f"tilewright {__version__}\n"


@pytest.mark.parametrize(
    ("command", "mention"), [("", "bench"), ("train", "mnist"), ("train mnist", "--nproc"), ("bench", "--plot")]
)
def test_every_command_has_help(tilewright, command, mention):
    status, out, _ = tilewright(*command.split(), "--help")
    assert status == 0
    assert out.startswith(f"Usage: tilewright {command}")
    assert mention in out


@pytest.mark.parametrize("group", ["", "train", "ckpt"])
def test_summaries_of_commands_are_not_cut(tilewright, monkeypatch, group):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in tilewright(*group.split(), "--help").out.split("Commands:")[1]


def test_a_full_disk_is_one_line_and_a_bug_keeps_its_traceback(tilewright, monkeypatch):
    monkeypatch.setattr(train_command, "_run", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert tilewright("train", "mnist") == (1, "", "tilewright: [Errno 28] No space left on device\n")
    monkeypatch.setattr(train_command, "_run", Mock(side_effect=OSError(errno.EBADF, "Bad file descriptor")))
    with pytest.raises(OSError, match="Bad file"):
        tilewright("train", "mnist")


SWALLOWS_CTRL_C = """
import signal
caught = 0
for _ in range({presses}):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        caught += 1
"""


@pytest.fixture
def careless_module(tmp_path, monkeypatch):
    """Imports a module that, like torch, swallows a Ctrl-C. A shell starts background jobs with SIGINT ignored."""

    def load(presses):
        (tmp_path / "careless.py").write_text(SWALLOWS_CTRL_C.format(presses=presses))
        importlib.invalidate_caches()
        return importlib.import_module("careless")

    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield load
    del sys.modules["careless"]
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert signal.getsignal(signal.SIGALRM) is signal.SIG_DFL


def test_ctrl_c_during_an_import_is_not_lost(tilewright, monkeypatch, careless_module):
    monkeypatch.setattr(train_command, "_run", lambda *_: (careless_module(presses=1), time.sleep(30)))
    assert tilewright("train", "mnist") == (130, "", "tilewright: interrupted\n")


def test_a_second_ctrl_c_does_not_wait_for_the_import(tilewright, monkeypatch, careless_module):
    monkeypatch.setattr(train_command, "_run", lambda *_: careless_module(presses=2))
    tilewright("train", "mnist")
    assert sys.modules["careless"].caught == 1
