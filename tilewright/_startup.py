"""Tells the `tilewright` command from a program that imports the library."""

import os
import sys


def is_the_command() -> bool:
    """True while Python starts the `tilewright` script or `python -m tilewright`."""
    if not sys.argv or "torch" in sys.modules:
        return False
    if sys.argv[0] == "-m":
        # Python is still looking for the module, and only the original arguments have its name.
        return sys.orig_argv[-len(sys.argv) :][:1] in (["tilewright"], ["-mtilewright"])
    return os.path.basename(sys.argv[0]) == "tilewright"
