"""Kernels for dense tensors."""
