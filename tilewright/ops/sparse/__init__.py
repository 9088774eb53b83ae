"""Operators on sparse matrices and on voxels."""

__all__: list[str] = []
