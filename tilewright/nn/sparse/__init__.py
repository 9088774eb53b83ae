"""Layers for voxels, and a linear layer with sparse weights."""

from tilewright.nn.sparse.linear import Linear

__all__ = [
    "Linear",
]
