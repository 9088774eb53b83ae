"""Marks new tensors' elements as unwritten, with bits that no computation is likely to give."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from tilewright.runtime.torch_private import TorchDispatchMode

# By the size of an element. Each is a NaN in every float type of that size.
_BLANKS = {2: (torch.int16, 0x7FA5), 4: (torch.int32, 0x7FE5_A5A5), 8: (torch.int64, 0x7FFD_A5A5_A5A5_A5A5)}
_ALLOCATORS = {f"aten::{name}" for name in "empty empty_like empty_strided new_empty new_empty_strided".split()}
_sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def blank_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The size and the bits of its storage's unwritten elements, or zeros if they were not marked."""
    size = _sizes.get(tensor.untyped_storage(), 0)
    return size, _BLANKS[size][1] if size else 0


def _mark(tensor: torch.Tensor) -> None:
    # A narrower integer would often hold those bits by chance.
    if tensor.itemsize in _BLANKS and (tensor.is_floating_point() or tensor.itemsize > 2):
        dtype, blank = _BLANKS[tensor.itemsize]
        torch.empty(0, dtype=dtype, device="cpu").set_(storage := tensor.untyped_storage()).fill_(blank)
        _sizes[storage] = tensor.itemsize


class MarkingBlanks(TorchDispatchMode):
    """Marks what `torch.empty` and its like make on the CPU, in this thread and in its backward passes."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.name().partition(".")[0] in _ALLOCATORS:
            if type(result) is torch.Tensor and result.is_cpu and result.layout == torch.strided:
                _mark(result)
        return result
