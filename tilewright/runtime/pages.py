"""Memory for the results and the scratch of plans, and for other large tensors."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime import torch_private
from tilewright.runtime.spec import Sizes, span

HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocation(
    shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device
) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The quickest function that makes such a tensor, and its arguments."""
    general = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if span(shape, strides) * dtype.itemsize >= HUGE_PAGE:
        return lambda: in_huge_pages(general()), ()
    # In deterministic mode torch fills new tensors, which its quicker allocator does not.
    if device.type != "cpu" or torch_private.is_deterministic():
        return general, ()
    return torch_private.empty_strided_cpu, (shape, strides, dtype)


def in_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks Linux for huge pages, which it is free to decline.

    Faulting in small pages takes longer than most kernels, and a random access to them also misses the TLB.
    """
    if type(unwritten) is Tensor and unwritten.is_cpu and unwritten.nbytes >= HUGE_PAGE:
        start = -(-unwritten.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        if (length := (unwritten.data_ptr() + unwritten.nbytes - start) // HUGE_PAGE * HUGE_PAGE) > 0:
            _madvise(start, length, mmap.MADV_HUGEPAGE)
    return unwritten
