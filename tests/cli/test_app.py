import contextlib
import errno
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


@pytest.fixture
def interrupted(tilewright, monkeypatch):
    """Runs a function as the command, and expects it to end as after Ctrl-C."""

    def run(function):
        monkeypatch.setattr(train_command, "_run", lambda *_: function())
        assert tilewright("train", "mnist") == (130, "", "tilewright: interrupted\n")

    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (signal.SIG_DFL, (0, 0))


def swallow_ctrl_c():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_swallowed_ctrl_c_still_stops_the_command(interrupted):
    def go_on():
        swallow_ctrl_c()
        time.sleep(30)
        print("went on")

    interrupted(go_on)


def test_an_error_that_ctrl_c_caused_is_not_shown(interrupted):
    def fail():
        swallow_ctrl_c()
        raise ImportError("half imported")

    interrupted(fail)


def test_slow_cleanup_after_ctrl_c_is_finished(interrupted):
    cleaned = []

    def clean_up():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            time.sleep(0.3)
            cleaned.append(True)

    interrupted(clean_up)
    assert cleaned
