"""Checkpoints that other libraries wrote. They are only ever read."""

from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.reader import read_foreign

__all__ = ["Hints", "read_foreign"]
