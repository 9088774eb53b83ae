"""Convolution of images: an implicit GEMM in general, and kernels of its own for one channel to a group."""
