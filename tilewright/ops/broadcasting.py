"""The shape, dtype and strides that PyTorch gives an elementwise result. Sizes may be symbolic."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Sizes, Spec, dense_strides


def empty_result(plan: Plan, inputs: Sequence[Spec]) -> Spec:
    """Where the inputs' layouts disagree, the earlier one wins."""
    first = inputs[0]
    if len(inputs) == 1 and first.is_contiguous():
        return plan.empty(first.shape, first.dtype)
    return plan.empty_strided(*_layout(*[(x.shape, x.stride()) for x in inputs]), _promoted_dtype(inputs))


def broadcasts_to(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether `expand(to)` would work. Dynamo traces through this."""
    return len(shape) <= len(to) and all(shape[-i] == 1 or shape[-i] == to[-i] for i in range(1, len(shape) + 1))


def _promoted_dtype(inputs: Sequence[Spec]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in inputs if tensor.ndim} or {tensor.dtype for tensor in inputs}
    return functools.reduce(torch.promote_types, dtypes)


def _layout(*layouts: tuple[Sizes, Sizes]) -> tuple[Sizes, Sizes]:
    shape = functools.reduce(_broadcast, [sizes for sizes, _ in layouts])
    rank = len(shape)
    if all(sizes == shape for sizes, _ in layouts):
        for order in [range(rank)[::-1], (1, 3, 2, 0)] if rank == 4 else [range(rank)[::-1]]:
            if all(_is_dense(*layout, order) for layout in layouts):
                return shape, dense_strides(shape, order)
    order = _memory_order(shape, [_expanded(*layout, shape) for layout in layouts])
    if all(layout == layouts[0] for layout in layouts) and _is_dense(*layouts[0], order):
        return layouts[0]
    return shape, dense_strides(shape, order)


def _broadcast(left: Sizes, right: Sizes) -> Sizes:
    rank = max(len(left), len(right))
    pairs = list(zip(*((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (left, right)), strict=True))
    for dim, (a, b) in enumerate(pairs):
        if a != 1 and b != 1 and a != b:
            raise RuntimeError(
                f"The size of tensor a ({a}) must match the size of tensor b ({b}) at non-singleton dimension {dim}"
            )
    return tuple(b if a == 1 else a for a, b in pairs)


def _expanded(sizes: Sizes, strides: Sizes, shape: Sizes) -> Sizes:
    """A dimension that stays of size 1 keeps its stride, which has a say in the order."""
    added = len(shape) - len(sizes)
    own = zip(sizes, strides, shape[added:], strict=True)
    return (0,) * added + tuple(0 if size == 1 and full != 1 else stride for size, stride, full in own)


def _memory_order(shape: Sizes, all_strides: Sequence[Sizes]) -> list[int]:
    """Dimensions, innermost first. A broadcast leaves some pairs undecided, so this is no ordinary sort."""

    def is_outside(dim: int, other: int) -> bool | None:
        for strides in all_strides:
            if strides[dim] != 0 and strides[other] != 0:
                if strides[dim] != strides[other]:
                    return bool(strides[dim] > strides[other])
                if shape[dim] > shape[other]:
                    return True
        return None

    order = list(range(len(shape)))[::-1]
    for moving in range(1, len(order)):
        for place in reversed(range(moving)):
            verdict = is_outside(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is not None:
                break
    return order


def _is_dense(shape: Sizes, strides: Sizes, order: Sequence[int]) -> bool:
    dense = dense_strides(shape, order)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense, strict=True))
