"""Sparse optimizers and clipping. An optimizer's result is its table after two steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import optim
from tilewright.kernels.shared.sizes import accumulator_dtype
from tilewright.verify.case import ALL_DTYPES, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": (torch.float32, torch.bfloat16)}
# Rows, width and ids.
_LARGE, _ODD = (16384, 64, 16384), (37, 5, 330)
# A large eps keeps the step from hanging on the sign of a sum near zero.
_LR, _BETAS, _EPS, _DECAY = 0.1, (0.9, 0.99), 0.1, 0.1


def _inputs(sizes: tuple[int, int, int], make: Maker) -> list[Tensor]:
    """Four ids in five are the same, so that their rows are summed in pieces.

    Gradients are multiples of 2^-10. Their sums are then exact in float32, whatever the order of additions.
    """
    rows, width, count = sizes
    ids = make.randint(rows, count) * (make.randint(5, count) == 0)
    return [make.randn(rows, width), ids, (make.randn(count, width) * 1024).round() / 1024]


def _with_gradient(weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table = weight.clone()
    table.grad = torch.sparse_coo_tensor(ids[None], rows.clone(), table.shape, check_invariants=False)
    return table


def _dense_gradient(weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Summed one row after the other, in the type of our sums."""
    dtype = accumulator_dtype(weight.dtype)
    return torch.zeros_like(weight, dtype=dtype).index_put_((ids,), rows.to(dtype), accumulate=True)


def _our_steps(optimizer_class: Callable[..., Any], weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table = _with_gradient(weight, ids, rows)
    optimizer = optimizer_class([table], _LR, _BETAS, _EPS, weight_decay=_DECAY)
    optimizer.step()
    optimizer.step()
    return table


def _stated_steps(rmsprop: bool, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """PyTorch has no twin with weight decay, float32 moments or RMSprop, so this states the formulas."""
    grad, (beta1, beta2) = _dense_gradient(weight, ids, rows), _BETAS
    touched = torch.zeros_like(weight, dtype=torch.bool).index_fill_(0, ids, True)
    mean, square = torch.zeros_like(grad), torch.zeros_like(grad)
    for step in (1, 2):
        square = beta2 * square + (1 - beta2) * grad * grad
        if rmsprop:
            change = mean = beta1 * mean + _LR * grad / (square + _EPS).sqrt()
        else:
            mean = beta1 * mean + (1 - beta1) * grad
            change = _LR * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * mean / (square.sqrt() + _EPS)
        updated = weight.to(grad.dtype) * (1 - _LR * _DECAY) - change
        weight = torch.where(touched, updated.to(weight.dtype), weight)
    return weight


def _our_clipping(order: float, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table, dense = _with_gradient(weight, ids, rows), weight.clone()
    dense.grad = dense_grad = weight.clone()
    optim.clip_grad_norm_([table, dense], 1.0, order)
    assert table.grad is not None
    return torch.cat([table.grad._values(), dense_grad])


def _stated_clipping(order: float, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    grad = _dense_gradient(weight, ids, rows)
    norm = torch.linalg.vector_norm(torch.cat([grad, weight.to(grad.dtype)]), order)
    return (torch.cat([rows, weight]).to(grad.dtype) / (norm + 1e-6)).to(weight.dtype)


def _cases(name: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], **small: Any) -> list[Case]:
    return [
        Case(f"{name}-large", ours, theirs, partial(_inputs, _LARGE), derivatives=0, **_ALIGNED),
        Case(f"{name}-odd", ours, theirs, partial(_inputs, _ODD), derivatives=0, **small),
    ]


_RMSPROP = partial(optim.SparseAdamAsync, sparse_rmsprop=True)

CASES = [
    *_cases("sparse_adam", partial(_our_steps, optim.SparseAdam), partial(_stated_steps, False), dtypes=ALL_DTYPES),
    *_cases("sparse_adam-async", partial(_our_steps, optim.SparseAdamAsync), partial(_stated_steps, False)),
    *_cases("sparse_adam-rmsprop", partial(_our_steps, _RMSPROP), partial(_stated_steps, True)),
    *_cases("clip_grad_norm", partial(_our_clipping, 2.0), partial(_stated_clipping, 2.0), dtypes=ALL_DTYPES),
    *(
        Case(
            f"clip_grad_norm-order-{order}",
            partial(_our_clipping, order),
            partial(_stated_clipping, order),
            partial(_inputs, _ODD),
            derivatives=0,
        )
        for order in (3, torch.inf)
    ),
]
