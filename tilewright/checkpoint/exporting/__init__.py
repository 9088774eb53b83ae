"""Writes weights for other programs: one safetensors file, alone or in a Hugging Face folder."""

from tilewright.checkpoint.exporting.export import Export
from tilewright.checkpoint.exporting.weights_file import is_file_target, write_weights

__all__ = ["Export", "is_file_target", "write_weights"]
