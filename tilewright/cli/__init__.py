"""The `tilewright` command: parsing and printing only.

Each command imports its library inside its function, so that it loads only what it runs.
"""

from tilewright.cli.app import main

__all__ = ["main"]
