"""Launches on a GPU. That of a plan is compiled and bound once, and a call only fills in addresses and scalars."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compiler import frontend
from tilewright.runtime.arguments import rebuilt
from tilewright.runtime.spec import Descriptor, Scalar, Spec, Values

# Triton compiles variants for an integer that is 1, a multiple of 16, or within 32 bits. This one is none of those.
_ANY_NUMBER = 2**32 + 1
Filler = Callable[[Values], Any]


@dataclass(frozen=True)
class TensorStandIn:
    """All that Triton reads of a tensor. On AMD it specialises a kernel for storage that 32-bit offsets can cover."""

    dtype: torch.dtype
    address: int
    storage_bytes: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.storage_bytes


@contextmanager
def current_device(device: torch.device) -> Iterator[None]:
    """Triton compiles for the current device, and launches in that device's current stream."""
    with torch.cuda.device(device):
        # The guard does nothing if the device is current, and a new thread then has no CUDA context. Triton
        # binds one only after it has encoded the TMA descriptors, which needs it.
        torch.cuda.set_device(device)
        yield


class BoundLaunch:
    """A step of a plan. `keywords` are those of `kernel[grid]`, with specs for tensors."""

    def __init__(
        self, kernel: frontend.Kernel, grid: tuple[int, int, int], keywords: dict[str, Any], device: torch.device
    ) -> None:
        described = stand_ins(kernel, keywords)
        with current_device(device):
            # Indexing loads the kernel, and gives Triton's own way into its launcher, which calls the launch hooks.
            self._launch = kernel.warmup(grid=grid, **described)[grid]
        parameters = frontend.parameters(kernel)
        self._arguments = [keywords.get(each.name, each.default) for each in parameters]
        self._fillers = _fillers(self._arguments)
        self._device, self._index = device, device.index
        # Triton 3.6 takes no descriptor inside a tuple.
        self._has_descriptors = any(isinstance(each, Descriptor) for each in self._arguments)

    def __call__(self, values: Values) -> None:
        arguments = _filled(self._arguments, self._fillers, values)
        stream = driver.active.get_current_stream(self._index)
        if self._has_descriptors or torch.cuda.current_device() != self._index:
            with current_device(self._device):
                self._launch(*arguments, stream=stream)
        else:
            self._launch(*arguments, stream=stream)


def stand_ins(kernel: frontend.Kernel, keywords: dict[str, Any]) -> dict[str, Any]:
    """Keywords for which Triton compiles the variant that suits every call of the plan."""
    passed = {each.name for each in frontend.parameters(kernel) if not each.is_constexpr}
    return {name: rebuilt(value, _stand_in) if name in passed else value for name, value in keywords.items()}


def _stand_in(leaf: Any) -> Any:
    if isinstance(leaf, Spec):
        return TensorStandIn(leaf.dtype, 0 if leaf.is_aligned or not leaf.numel() else 1, leaf.buffer.nbytes)
    if isinstance(leaf, Descriptor):
        return TensorDescriptor(_stand_in(leaf.base), list(leaf.shape), list(leaf.strides), list(leaf.block_shape))
    return leaf.kind(_ANY_NUMBER) if isinstance(leaf, Scalar) else leaf


def _fillers(arguments: Sequence[Any]) -> list[tuple[int, Filler]]:
    """The positions of the arguments that differ from call to call, and what gives each."""
    return [(position, filler) for position, each in enumerate(arguments) if (filler := _filler(each))]


def _filled(arguments: Sequence[Any], fillers: list[tuple[int, Filler]], values: Values) -> tuple[Any, ...]:
    filled = list(arguments)
    for position, filler in fillers:
        filled[position] = filler(values)
    return tuple(filled)


def _filler(argument: Any) -> Filler | None:
    if isinstance(argument, Spec):
        return _address(argument)
    if isinstance(argument, Scalar):
        return itemgetter(argument.number)
    if isinstance(argument, Descriptor):
        return _descriptor(argument)
    if isinstance(argument, tuple) and (fillers := _fillers(argument)):
        return lambda values: _filled(argument, fillers, values)
    return None


def _address(spec: Spec) -> Filler:
    """Triton's launchers take a number for a pointer. That of an empty tensor is null, as in torch."""
    number, offset = spec.buffer.number, spec.buffer.start + spec.offset * spec.itemsize
    return (lambda values: values[number].data_ptr() + offset) if spec.numel() else lambda _: 0


def _descriptor(described: Descriptor) -> Filler:
    checked, address, base = _stand_in(described), _address(described.base), described.base

    def fill(values: Values) -> TensorDescriptor:
        # A copy, because threads share plans.
        descriptor = copy.copy(checked)
        descriptor.base = TensorStandIn(base.dtype, address(values), base.buffer.nbytes)
        return descriptor

    return fill
