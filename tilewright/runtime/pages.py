"""Memory for large tensors."""

from __future__ import annotations

import ctypes
import mmap

from torch import Tensor

HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def in_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks Linux for huge pages, which it is free to decline.

    Faulting in small pages takes longer than most kernels, and a random access to them also misses the TLB.
    """
    if type(unwritten) is Tensor and unwritten.is_cpu and unwritten.nbytes >= HUGE_PAGE:
        start = -(-unwritten.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        if (length := (unwritten.data_ptr() + unwritten.nbytes - start) // HUGE_PAGE * HUGE_PAGE) > 0:
            _madvise(start, length, mmap.MADV_HUGEPAGE)
    return unwritten
