"""Products and softmax of sparse matrices. PyTorch works on the dense matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.sparse.pattern import Pattern, trusted_pattern
from tilewright.ops.sparse.pattern_indices import from_positions
from tilewright.ops.sparse.products import addmm, masked_matmul, matmul
from tilewright.ops.sparse.softmax import softmax
from tilewright.verify.case import BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}


def _mask(make: Maker, height: int, width: int, one_in: int) -> Tensor:
    """One row is empty, and one is full, so that it is split."""
    mask = make.randint(one_in, height, width) == 0
    mask[1], mask[2] = False, True
    return mask


def _pattern(mask: Tensor) -> Pattern:
    return trusted_pattern(*from_positions(mask.flatten().nonzero()[:, 0], tuple(mask.shape), torch.int32))


def _dense(mask: Tensor, values: Tensor, fill: float = 0) -> Tensor:
    return values.new_full(mask.shape, fill).masked_scatter(mask, values)


def _case(
    name: str,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    sparse: tuple[int, int, int],
    *dense: tuple[int, ...],
    **options: Any,
) -> Case:
    """Both functions take a mask, its values and the dense tensors."""

    def inputs(make: Maker) -> list[Tensor]:
        mask = _mask(make, *sparse)
        return [mask, make.randn(int(mask.sum())), *(make.randn(*shape) for shape in dense)]

    return Case(f"sparse_matrix-{name}", ours, theirs, inputs, **options)


def _matmul(name: str, sparse: tuple[int, int, int], dense: tuple[int, ...], **options: Any) -> Case:
    def ours(mask: Tensor, values: Tensor, x: Tensor) -> Any:
        return matmul((_pattern(mask), values), x)

    return _case(name, ours, lambda mask, values, x: _dense(mask, values) @ x, sparse, dense, **options)


def _softmax(name: str, sparse: tuple[int, int, int], **options: Any) -> Case:
    def theirs(mask: Tensor, values: Tensor) -> Tensor:
        return _dense(mask, values, torch.finfo(values.dtype).min).softmax(1)[mask]

    return _case(name, lambda mask, values: softmax((_pattern(mask), values))[1], theirs, sparse, **options)


def _through_torch_layouts(mask: Tensor, values: Tensor, a: Tensor, b: Tensor) -> Any:
    """The indices of both layouts are inspected."""
    pattern = _pattern(mask)
    sampled = masked_matmul(a, b, pattern.to_sparse(values.detach(), torch.sparse_coo))
    return matmul(pattern.to_sparse(sampled.values() * values), b.T)


CASES = [
    _matmul("matmul", (1024, 8192, 256), (8192, 64), **_ALIGNED),
    _matmul("odd-vector", (5, 530, 60), (530,)),
    _case(
        "odd-addmm",
        lambda mask, values, bias, x: addmm(bias, (_pattern(mask), values), x, beta=0.5, alpha=2),
        lambda mask, values, bias, x: torch.addmm(bias, _dense(mask, values), x, beta=0.5, alpha=2),
        (4, 270, 60),
        (19,),
        (270, 19),
    ),
    _case(
        "odd-layouts",
        _through_torch_layouts,
        lambda mask, values, a, b: (a @ b * _dense(mask, values)) @ b.T,
        (7, 9, 3),
        (7, 19),
        (19, 9),
    ),
    _softmax("softmax", (1024, 8192, 256), **_ALIGNED),
    _softmax("odd-softmax", (5, 1100, 60)),
]
