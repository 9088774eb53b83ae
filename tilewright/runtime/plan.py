"""A plan: the tensors that a call allocates and the steps that fill them. A planner builds it without any data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.compiler.frontend import Kernel
from tilewright.runtime.spec import Buffer, Spec, dense_strides, format_order, span
from tilewright.runtime.targets import Target

_CONTIGUOUS = torch.contiguous_format


class Launch(NamedTuple):
    kernel: Kernel
    grid: Sequence[int]
    arguments: dict[str, Any]


class Glue(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Plan:
    """A new tensor is a result if the planner hands it back, and scratch if not."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target
        self.steps: list[Launch | Glue] = []
        self.allocations: list[Spec] = []

    def launch(self, kernel: Kernel, grid: Sequence[int], /, **arguments: Any) -> None:
        """Like `kernel[grid](**arguments)`. Options that only concern a GPU, such as `num_warps`, may be given."""
        self.steps.append(Launch(kernel, grid, arguments))

    def glue(self, function: Callable[..., object], /, *arguments: Any) -> None:
        """Call a function of tensors that leaves to torch what is no arithmetic of ours: a copy, a sort, a scan."""
        self.steps.append(Glue(function, arguments))

    def empty_strided(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Spec:
        if shape and min(shape) < 0:
            raise RuntimeError(f"Trying to create a tensor with a negative dimension: {list(shape)}")
        buffer = Buffer(self.device, span(shape, strides) * dtype.itemsize)
        self.allocations.append(spec := Spec(buffer, dtype, tuple(shape), tuple(strides)))
        return spec

    def empty(self, shape: Sequence[int], dtype: torch.dtype, memory_format: torch.memory_format = _CONTIGUOUS) -> Spec:
        strides: Sequence[int]
        if memory_format is _CONTIGUOUS:
            strides = dense_strides(shape)
        elif 0 in shape:
            # Only in these formats does torch multiply strides by a size of 0.
            strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
        else:
            strides = dense_strides(shape, format_order(len(shape), memory_format))
        return self.empty_strided(shape, strides, dtype)

    def empty_like(self, x: Spec, dtype: torch.dtype | None = None) -> Spec:
        """With the strides that `torch.empty_like` gives."""
        return self.empty_strided(x.shape, _strides_like(x), dtype or x.dtype)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Spec:
        return self.fill(self.empty(shape, dtype), 0)

    def fill(self, x: Spec, value: float) -> Spec:
        if x.numel():
            self.glue(Tensor.fill_, x, value)
        return x

    def copy(self, to: Spec, x: Spec) -> Spec:
        if to.numel():
            self.glue(Tensor.copy_, to, x)
        return to

    def contiguous(self, x: Spec, dtype: torch.dtype | None = None) -> Spec:
        """`x` itself if it is contiguous and of that dtype, or else a copy that is."""
        if x.is_contiguous() and dtype in (None, x.dtype):
            return x
        return self.copy(self.empty(x.shape, dtype or x.dtype), x)

    def reshape(self, x: Spec, shape: Sequence[int]) -> Spec:
        """A view, or where the strides allow none, a copy."""
        viewed = x.view_or_none(shape)
        return self.contiguous(x).view(shape) if viewed is None else viewed


def _strides_like(x: Spec) -> Sequence[int]:
    order = sorted(range(x.ndim), key=lambda dim: (x.strides[dim], x.shape[dim]))
    if x.permute(*order[::-1]).is_contiguous():
        return x.strides
    # Strides of 0 leave the order open. Torch settles it on a tensor of two elements a side, which costs nothing.
    small = [min(size, 2) for size in x.shape]
    ranks = [sorted({0, *x.strides}).index(stride) for stride in x.strides]
    model = torch.empty_like(torch.empty_strided(small, [2 * rank for rank in ranks], device="cpu"))
    return dense_strides(x.shape, sorted(range(x.ndim), key=lambda dim: (model.stride(dim), small[dim])))


class FakePlan:
    """Stands in for a plan while a compiler asks for the results alone. Its tensors are fake, and may be symbolic."""

    def __init__(self, like: Tensor) -> None:
        self.device, self._like = like.device, like

    def empty_strided(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._like.new_empty_strided(shape, strides, dtype=dtype)

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, memory_format: torch.memory_format = _CONTIGUOUS
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device, memory_format=memory_format)

    def empty_like(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_like(x, dtype=dtype)
