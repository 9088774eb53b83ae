"""What a planner knows of an argument: all but its data."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

ALIGNMENT = 16
SHORTEST_VARYING = 64
Sizes = tuple[int, ...]
# The tensors and scalars of one call, by their numbers.
Values = Sequence[Any]


@dataclass(eq=False, slots=True)
class Scalar:
    """A number that may change in every call, such as a learning rate. A planner can only hand it to a kernel.

    That kernel's parameter must declare its type, such as `tl.float64` or `tl.int64`.
    List an integer in `do_not_specialize` too: a plan never specialises on it, and the audit must judge the same code.
    """

    number: int
    kind: type

    def __bool__(self) -> bool:
        raise TypeError("A planner cannot read a Scalar")


class Length(int):
    """The first size of a tensor in a parameter that is annotated `Varying`. Nearby lengths share a plan.

    As a number it is a bound, at most 3% above the size, which suits grids and scratch. `len` and `numel` give such
    bounds. A result or a view whose shape starts with it has the exact size, and a kernel gets that from `exact_len` or
    `exact_numel`. Tensors that are equally long have the same Length, and short ones have none.
    """

    # The exact size, times the elements in a row of each tensor that has it.
    multiples: dict[int, Scalar]
    __hash__ = int.__hash__

    def __new__(cls, size: int) -> Length:
        step = 1
        while step * (64 if step < 1024 else 512) <= size:
            step *= 2
        length = super().__new__(cls, size | step - 1)
        length.multiples = {}
        return length

    def __eq__(self, other: object) -> bool:
        """A tensor that happens to be as long as the bound is not as long as those that have this length."""
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of an argument, a result or a piece of scratch.

    It lies `start` bytes into the tensor that has this `number` among the values of a call.
    """

    device: torch.device
    nbytes: int
    is_aligned: bool = True
    is_argument: bool = False
    is_scratch: bool = False
    number: int = -1
    start: int = 0


class Spec:
    """A tensor without data. Its methods do what those of a tensor do, and none of them copies."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(self, buffer: Buffer, dtype: torch.dtype, shape: Sizes, strides: Sizes, offset: int = 0) -> None:
        self.buffer, self.dtype, self.shape, self.strides, self.offset = buffer, dtype, shape, strides, offset

    def __repr__(self) -> str:
        return f"Spec({self.dtype}, shape={self.shape}, strides={self.strides})"

    def __bool__(self) -> bool:
        raise TypeError("A planner cannot read a tensor")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Spec]:
        return (self[index] for index in range(len(self)))

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether it is known to start on a multiple of 16 bytes."""
        return self.buffer.is_aligned and self.offset * self.itemsize % ALIGNMENT == 0

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def exact_len(self) -> int | Scalar:
        """Like `exact_numel`, this is for a kernel's parameter of type `tl.int64`."""
        return length.multiples[1] if isinstance(length := self.shape[0], Length) else length

    def exact_numel(self) -> int | Scalar:
        if self.shape and isinstance(length := self.shape[0], Length):
            return length.multiples[math.prod(self.shape[1:])]
        return self.numel()

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        if memory_format == torch.contiguous_format:
            if 0 in self.shape:
                return True
        elif self.ndim != (4 if memory_format == torch.channels_last else 5):
            return False
        step = 1
        for dim in format_order(self.ndim, memory_format):
            if self.shape[dim] != 1 and self.strides[dim] != step:
                return False
            step *= self.shape[dim]
        return True

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Spec:
        return Spec(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def permute(self, *dims: int) -> Spec:
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def transpose(self, one: int, other: int) -> Spec:
        dims = list(range(self.ndim))
        dims[one], dims[other] = dims[other], dims[one]
        return self.permute(*dims)

    @property
    def mT(self) -> Spec:
        return self.transpose(-2, -1)

    def unsqueeze(self, dim: int) -> Spec:
        dim %= self.ndim + 1
        stride = self.shape[dim] * self.strides[dim] if dim < self.ndim else 1
        return self.as_strided(
            (*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], stride, *self.strides[dim:])
        )

    def expand(self, shape: Sequence[int]) -> Spec:
        added = len(shape) - self.ndim
        own = list(zip(self.shape, self.strides, shape[added:], strict=True))
        if any(size not in (1, full) for size, _, full in own):
            raise RuntimeError(f"A tensor of shape {list(self.shape)} cannot be expanded to {list(shape)}")
        return self.as_strided(shape, [0] * added + [stride if size == full else 0 for size, stride, full in own])

    def view(self, shape: Sequence[int]) -> Spec:
        if (viewed := self.view_or_none(shape)) is None:
            raise RuntimeError(f"{self} has no view of shape {list(shape)}")
        return viewed

    def view_or_none(self, shape: Sequence[int]) -> Spec | None:
        """None where the strides allow no such view. One size may be -1."""
        if -1 in shape:
            shape = [self.numel() // -math.prod(shape) if size == -1 else size for size in shape]
        if math.prod(shape) != self.numel():
            raise RuntimeError(f"shape {list(shape)} is invalid for input of size {self.numel()}")
        if self.is_contiguous():
            return self.as_strided(shape, dense_strides(shape))
        # Each run of evenly spaced elements must be cut into whole dimensions.
        runs = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = runs.pop()
            while left % size and runs and runs[-1][1] == left * step:
                left *= runs.pop()[0]
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.as_strided(shape, strides[::-1])

    def __getitem__(self, index: Any) -> Spec:
        """Integers, slices and one Ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - len(parts) + (gap < len(parts)))
        shape, strides, offset = [], [], self.offset
        for part, size, stride in zip(parts, self.shape, self.strides, strict=True):
            chosen = range(size)[part]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
                chosen = chosen.start
            offset += chosen * stride
        return Spec(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)


Varying = Annotated[Spec, "Varying"]


@dataclass(frozen=True)
class Descriptor:
    """Becomes Triton's `TensorDescriptor` when the plan runs."""

    base: Spec
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]


def format_order(dims: int, memory_format: torch.memory_format) -> Sequence[int]:
    """Dimensions, innermost first."""
    return range(dims)[::-1] if memory_format == torch.contiguous_format else (1, *range(dims - 1, 1, -1), 0)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Sizes:
    """`order` lists the dimensions, innermost first. Sizes may be symbolic."""
    strides = [0] * len(shape)
    step: Any = 1
    for dim in range(len(shape))[::-1] if order is None else order:
        strides[dim] = step
        step = step * (shape[dim] or 1 if isinstance(shape[dim], int) else torch.sym_max(shape[dim], 1))
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
