"""Kernels for embedding tables, plain and hashed."""
