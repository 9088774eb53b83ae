"""Watch one call of a function, to see whether it does nothing but allocate, take views and launch CPU kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.runtime.cpu.compiled import HEADER_WORDS, CompiledKernel

_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# The answers of these follow from sizes, strides and dtypes.
_QUESTIONS = frozenset(
    "shape ndim dtype device is_cpu is_cuda layout itemsize nbytes "
    "size dim stride numel element_size is_contiguous is_floating_point promote_types __len__".split()
)
# These read no element unless they make a copy, which is noticed.
_VIEWS = frozenset(
    "T mT t view reshape flatten unflatten permute transpose movedim expand expand_as squeeze unsqueeze narrow select "
    "unbind contiguous".split()
)
# A replay keeps all its tensors until it ends, and a call that needs more gains nothing from one.
_MOST_BYTES = 2**27

# By thread.
in_progress: dict[int, Recording] = {}
# The threads that would end their recordings do not exist after a fork.
os.register_at_fork(after_in_child=in_progress.clear)


class Launch(NamedTuple):
    """Each of the `pointers` is a position in `words`, the number of a tensor, and an offset from it in bytes."""

    kernel: CompiledKernel
    words: list[Any]
    pointers: list[tuple[int, int, int]]


class Recording(TorchFunctionMode):
    """`tensors` are the inputs and then the allocations. Anything else that the call does spoils the recording."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(inputs)
        self.launches: list[Launch] = []
        self.is_spoilt = False
        self._inputs = len(inputs)
        self._numbers = {_storage_of(tensor): number for number, tensor in enumerate(inputs)}
        # A view of them could stand for either.
        self.inputs_share_memory = len(self._numbers) < len(inputs)

    def watch(self, function: Callable[..., Any], *args: Any) -> Any:
        """A `with` would enter and leave through Python functions, where Ctrl-C could leave the mode on for good."""
        thread = threading.get_ident()
        in_progress[thread] = self
        try:
            torch._C._push_on_torch_function_stack(self)
            return function(*args)
        finally:
            try:
                torch._C._pop_torch_function_stack()
            finally:
                in_progress.pop(thread, None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if not (self.is_spoilt or self._can_repeat(name, args, kwargs, result)):
            self.spoil()
        return result

    def _can_repeat(self, name: str, args: Any, kwargs: Any, result: Any) -> bool:
        # A size or an index that is a tensor is read where no mode sees it.
        subjects = 0 if name in ("empty", "empty_strided") else 2 if name == "expand_as" else 1
        if _holds_tensor([*args[subjects:], *(kwargs or {}).values()]):
            return False
        if name in _ALLOCATORS:
            self._numbers[_storage_of(result)] = len(self.tensors)
            self.tensors.append(result)
            return result.is_cpu and sum(each.nbytes for each in self.tensors[self._inputs :]) <= _MOST_BYTES
        if name == "data_ptr":
            return self._numbers.get(_storage_of(args[0]), -1) >= self._inputs
        # An explicit offset counts from the storage's start, and an index that is a tensor would be read.
        is_view = name == "as_strided" and len(args) == 3 and not kwargs
        if is_view or name in _VIEWS or (name == "__getitem__" and _is_plain_index(args[1])):
            views = result if isinstance(result, tuple) else (result,)
            return all(_storage_of(view) == _storage_of(args[0]) for view in views)
        return name in _QUESTIONS

    def spoil(self) -> None:
        self.is_spoilt = True
        self.tensors.clear()

    def note_launch(self, kernel: CompiledKernel, words: list[Any], tensors: Sequence[Tensor]) -> None:
        numbers = [self._numbers.get(_storage_of(tensor)) for tensor in tensors]
        if self.is_spoilt or None in numbers or len(tensors) != len(kernel.pointer_slots):
            self.spoil()
            return
        pointers = [
            (HEADER_WORDS + slot, number, words[HEADER_WORDS + slot] - self.tensors[number].data_ptr())
            for slot, number, tensor in zip(kernel.pointer_slots, numbers, tensors, strict=True)
            if number is not None and tensor.numel()
        ]
        self.launches.append(Launch(kernel, words, pointers))


def _storage_of(tensor: Tensor) -> int:
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)


def _is_plain_index(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(map(_is_plain_index, index))
    if isinstance(index, slice):
        return all(map(_is_plain_index, (index.start, index.stop, index.step)))
    return index is None or index is Ellipsis or type(index) is int
