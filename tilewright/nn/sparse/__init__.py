"""Layers for voxels, and a linear layer with sparse weights."""

__all__: list[str] = []
