"""Operators with autograd. One that has a twin in `torch` or `torch.nn.functional` takes the twin's arguments."""

from tilewright.ops.conv import conv2d
from tilewright.ops.cross_entropy import cross_entropy
from tilewright.ops.gemm import addmm, bmm, linear, matmul
from tilewright.ops.softmax import log_softmax, softmax

__all__ = ["addmm", "bmm", "conv2d", "cross_entropy", "linear", "log_softmax", "matmul", "softmax"]
