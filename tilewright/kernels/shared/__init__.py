"""Pieces that kernels of several domains are built from."""
