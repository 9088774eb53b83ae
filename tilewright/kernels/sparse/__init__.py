"""Kernels for sparse matrices, attention patterns and voxels."""
