import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from tilewright import __version__
from tilewright.cli import main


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


def test_the_command_line_itself_imports_no_torch():
    # A bare package stands in for `tilewright/__init__.py`, whose imports are not the command line's doing.
    script = """
import importlib.util, sys
sys.modules["tilewright"] = importlib.util.module_from_spec(importlib.util.find_spec("tilewright"))
sys.modules["torch"] = None
from tilewright.cli import main
main(["train", "mnist", "--help"])
"""
    assert "--epochs" in subprocess.check_output([sys.executable, "-c", script], text=True)
