"""Memory for the results and the scratch of plans, and for other large tensors."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime import torch_private
from tilewright.runtime.spec import Length, Sizes, span

HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocation(
    shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device
) -> tuple[Callable[..., Tensor], tuple[Any, ...] | int]:
    """The quickest function that makes such a tensor, and its arguments, or which value is its exact length."""
    make: Callable[..., Tensor] = torch_private.empty_strided_cpu
    is_huge = span(shape, strides) * dtype.itemsize >= HUGE_PAGE
    # In deterministic mode torch fills new tensors, which its quicker allocator does not.
    if is_huge or device.type != "cpu" or torch_private.is_deterministic():
        make = functools.partial(_empty_strided, device)
    if shape and isinstance(shape[0], Length):
        return lambda length: make((length, *shape[1:]), strides, dtype), shape[0].multiples[1].number
    return make, (shape, strides, dtype)


def new_matrices(
    leading: Sequence[Sequence[int]], widths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Contiguous tensors with these leading and last sizes, each with memory of its own."""
    make: Callable[..., Tensor] = torch_private.empty_strided_cpu
    if device.type != "cpu" or torch_private.is_deterministic():
        make = functools.partial(_empty_strided, device)
    most = HUGE_PAGE // dtype.itemsize
    return [
        make((sizes[0], width), (width, 1), dtype)
        if len(sizes) == 1 and sizes[0] * width < most
        else in_huge_pages(torch.empty((*sizes, width), dtype=dtype, device=device))
        for sizes, width in zip(leading, widths, strict=True)
    ]


def _empty_strided(device: torch.device, shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
    return in_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=device))


def in_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks Linux for huge pages, which it is free to decline.

    Faulting in small pages takes longer than most kernels, and a random access to them also misses the TLB.
    """
    if type(unwritten) is Tensor and unwritten.is_cpu and unwritten.nbytes >= HUGE_PAGE:
        start = -(-unwritten.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        if (length := (unwritten.data_ptr() + unwritten.nbytes - start) // HUGE_PAGE * HUGE_PAGE) > 0:
            _madvise(start, length, mmap.MADV_HUGEPAGE)
    return unwritten
