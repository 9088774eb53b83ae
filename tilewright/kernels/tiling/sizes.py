"""Size arithmetic for planners."""

from __future__ import annotations

import operator

import torch
import triton.language as tl

from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Masked lanes of the last tile reach a little past a tensor's end.
_LARGEST_32_BIT = 2**31 - 2**24


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, smallest: int = 1, largest: int = 2**62) -> int:
    """The first power of two that holds `count`, kept between two others."""
    return min(max(1 << max(count - 1, 0).bit_length(), smallest), largest)


def index_type(*tensors: Spec | None) -> tl.dtype:
    """The integer type in which a kernel can count these tensors' elements and compute offsets into them."""
    for tensor in tensors:
        if tensor is not None and (tensor.numel() > _LARGEST_32_BIT or _span(tensor) > _LARGEST_32_BIT):
            return tl.int64
    return tl.int32


def _span(tensor: Spec) -> int:
    return 0 if tensor.is_contiguous() else sum(map(operator.mul, tensor.shape, tensor.stride()))


def multiples_of_8(target: Target, *values: int) -> tuple[bool, ...] | None:
    """For `math.assume_multiples_of_8`: which values are such, or None if a GPU's compiler would learn nothing."""
    if target.is_cpu or not any(value % 16 == 8 for value in values):
        return None
    return tuple(value % 8 == 0 for value in values)


def has_costly_loads(index: tl.dtype, depth: int, width: int) -> bool:
    """Whether a GPU's loads need more registers: their offsets have 64 bits, or they take one element at a time."""
    return index is tl.int64 or depth % 8 != 0 or width % 8 != 0


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
