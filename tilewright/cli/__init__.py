"""The `tilewright` command: parsing and printing only.

Each command imports its library inside its function, so that `--help` does not wait for torch.
"""

from tilewright.cli.app import main

__all__ = ["main"]
