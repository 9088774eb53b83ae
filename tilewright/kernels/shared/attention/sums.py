"""Gradients that several tiles of queries add to, and how the tiles are dealt out so that no two programs meet."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from tilewright.kernels.shared.attention.backward import Axes
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

# Copies of a gradient may take this many times its memory, or so many elements if that is more.
_MOST_COPIES, _FREE_ELEMENTS = 8, 2**22
_BUSY_ENOUGH = 0.85


class Shared(NamedTuple):
    """A gradient, and the names of the axes along which tiles add to the same elements of it."""

    grad: Spec
    axes: Collection[str]

    def copies(self, parts: Axes) -> int:
        return prod(getattr(parts, axis) for axis in self.axes)

    def start(self, plan: Plan, parts: Axes) -> tuple[Spec, Axes]:
        """Zeroed copies along a new first axis, and the stride from one to the next along each axis of `parts`."""
        grad, copies, dtype = self.grad, self.copies(parts), accumulator_dtype(self.grad.dtype)
        if copies == 1 and dtype == grad.dtype:
            sums = grad.unsqueeze(0)
        else:
            sums = plan.empty_strided((copies, *grad.shape), (grad.numel(), *grad.strides), dtype)
        strides, stride = dict.fromkeys(Axes._fields, 0), grad.numel()
        for axis in self.axes:
            strides[axis], stride = stride, stride * getattr(parts, axis)
        return plan.fill(sums, 0), Axes(**strides)

    def finish(self, plan: Plan, sums: Spec) -> None:
        if sums.buffer is self.grad.buffer:
            return
        if len(sums) == 1:
            plan.copy(self.grad, sums[0])
        else:
            size = self.grad.numel()
            sum_into(plan, self.grad.as_strided((size,), (1,)), sums.as_strided((len(sums), size), (size, 1)))


def deal(counts: Axes, shared: Sequence[Shared], workers: int) -> Axes:
    """Into how many parts to cut each axis: as few copies as will keep the workers busy, within the limit on memory."""
    contested = {axis for each in shared for axis in each.axes}
    parts = counts._replace(**dict.fromkeys(contested, 1))
    while busy_share(counts, parts, workers) < _BUSY_ENOUGH:
        finer = [_finer(counts, parts, axis) for axis in Axes._fields if getattr(parts, axis) < getattr(counts, axis)]
        affordable = [each for each in finer if all(_is_affordable(sums, each) for sums in shared)]
        if not affordable:
            break
        parts = max(affordable, key=lambda each: busy_share(counts, each, workers))
    return parts


def busy_share(counts: Axes, parts: Axes, workers: int) -> float:
    """Of the workers' time, if every program took as long as the longest."""
    turns = prod(map(cdiv, counts, parts))
    return prod(counts) / (turns * cdiv(prod(parts), workers) * workers)


def _finer(counts: Axes, parts: Axes, axis: str) -> Axes:
    """With the fewest more parts along this axis that shorten the longest."""
    count = getattr(counts, axis)
    return parts._replace(**{axis: cdiv(count, cdiv(count, getattr(parts, axis)) - 1)})


def _is_affordable(sums: Shared, parts: Axes) -> bool:
    return sums.copies(parts) <= max(_MOST_COPIES, _FREE_ELEMENTS // sums.grad.numel())
