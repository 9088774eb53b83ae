"""SGD, Adagrad and FTRL with sparse gradients. A case's result is its table after two steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case
from tilewright.cases.declaration import Operator
from tilewright.cases.sparse_gradients import dense_gradient, table_and_gradient, with_gradient

_LR, _INITIAL, _L1, _L2, _BETA = 0.1, 0.5, 0.3, 0.2, 1.0
# Takes the weight, the gradient and a dict of state, and gives the new weight.
Formula = Callable[[Tensor, Tensor, dict[str, Any]], Tensor]


def _our_steps(make: Callable[..., Any], weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    optimizer = make([table := with_gradient(weight, ids, rows)], _LR)
    optimizer.step()
    optimizer.step()
    return table


def _stated_steps(formula: Formula, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    grad, state = dense_gradient(weight, ids, rows), {"squares": _INITIAL, "linear": 0.0}
    touched = torch.zeros_like(weight, dtype=torch.bool).index_fill_(0, ids, True)
    for _ in range(2):
        weight = torch.where(touched, formula(weight.to(grad.dtype), grad, state).to(weight.dtype), weight)
    return weight


def _sgd(weight: Tensor, grad: Tensor, state: dict[str, Any]) -> Tensor:
    return weight - _LR * grad


def _adagrad(rowwise: bool, weight: Tensor, grad: Tensor, state: dict[str, Any]) -> Tensor:
    state["squares"] = state["squares"] + (grad.square().mean(1, keepdim=True) if rowwise else grad.square())
    return weight - _LR * grad / (state["squares"].sqrt() + 1e-10)


def _ftrl(weight: Tensor, grad: Tensor, state: dict[str, Any]) -> Tensor:
    before, state["squares"] = state["squares"], state["squares"] + grad.square()
    state["linear"] = linear = state["linear"] + grad - (state["squares"] ** 0.5 - before**0.5) / _LR * weight
    return -linear.sign() * (linear.abs() - _L1).relu() / ((_BETA + state["squares"].sqrt()) / _LR + _L2)


def _checks(name: str, make: Callable[..., Any], formula: Formula, width: int = 5) -> list[Case]:
    ours, theirs = partial(_our_steps, make), partial(_stated_steps, formula)
    operator = Operator(ours, theirs, table_and_gradient, derivatives=0, reads_values=True, is_traceable=False)
    return [
        operator.small(f"{name}-odd", 7, width, 19, dtypes=ALL_DTYPES),
        operator.aligned(f"{name}-large", 20_000, 64, 8192, dtypes=FLOAT32 + BFLOAT16),
    ]


_adagrad_of = partial(tw.optim.SparseAdagrad, initial_accumulator_value=_INITIAL)
_ftrl_of = partial(tw.optim.SparseFtrl, l1=_L1, l2=_L2, beta=_BETA, initial_accumulator_value=_INITIAL)

CASES = [
    *_checks("sparse_sgd", tw.optim.SGD, _sgd),
    *_checks("sparse_adagrad", _adagrad_of, partial(_adagrad, False)),
    # Wider than a tile, so that the rows' sums take a launch of their own.
    *_checks("sparse_adagrad-rowwise", partial(_adagrad_of, rowwise=True), partial(_adagrad, True), width=261),
    *_checks("sparse_ftrl", _ftrl_of, _ftrl),
]
