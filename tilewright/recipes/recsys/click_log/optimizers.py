"""The tables' optimizers on either engine. Those that torch lacks are written here in its operators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilewright import optim
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings, TableOptimizer
from tilewright.recipes.settings import Engine

# About the square of the gradient that one sample gives a row, as the loss is a batch's mean. From zero, a first step
# would be as long for a gradient that is only rounding. From FTRL's usual 0.1, rows would hardly move.
_FIRST_SUM = 1e-10
_ADAGRAD_EPS = 1e-10


def table_optimizer(settings: ClickLogSettings, tables: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
    on_torch = settings.engine == Engine.TORCH
    if on_torch and not torch.sparse.check_sparse_tensor_invariants.is_enabled():
        # Torch's Adagrad warns unless its default is asked for.
        torch.sparse.check_sparse_tensor_invariants.disable()
    sums: dict[str, Any] = {"initial_accumulator_value": _FIRST_SUM}
    optimizer: torch.optim.Optimizer
    match settings.optimizer:
        case TableOptimizer.ADAM:
            optimizer = (torch.optim.SparseAdam if on_torch else optim.SparseAdam)(tables)
        case TableOptimizer.ADAGRAD:
            optimizer = (torch.optim.Adagrad if on_torch else optim.SparseAdagrad)(tables, **sums)
        case TableOptimizer.ROWWISE_ADAGRAD:
            optimizer = _RowwiseAdagrad(tables) if on_torch else optim.SparseAdagrad(tables, rowwise=True, **sums)
        case TableOptimizer.FTRL:
            optimizer = _Ftrl(tables, l1=settings.l1) if on_torch else optim.SparseFtrl(tables, l1=settings.l1, **sums)
    # Set here, as torch's SparseAdam refuses to start at zero.
    optimizer.param_groups[0]["lr"] = settings.table_lr
    return optimizer


class _RowOptimizer(torch.optim.Optimizer):
    """Updates the rows that a sparse gradient names."""

    def __init__(self, tables: Iterable[torch.nn.Parameter], **options: float) -> None:
        super().__init__(tables, {"lr": 0.0} | options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            # FTRL moves a row even at a rate of zero, and the warm-up must not.
            for table in group["params"] if group["lr"] else []:
                if table.grad is not None:
                    gradient = table.grad.coalesce()
                    self._update(table, gradient.indices()[0], gradient.values(), group)

    def _update(self, table: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        raise NotImplementedError


class _RowwiseAdagrad(_RowOptimizer):
    def _update(self, table: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[table]):
            state["row_sum"] = table.new_full((len(table), 1), _FIRST_SUM)
        sums = state["row_sum"].index_add_(0, rows, gradient.square().mean(1, keepdim=True))[rows]
        table.index_add_(0, rows, gradient / (sums.sqrt() + _ADAGRAD_EPS), alpha=-group["lr"])


class _Ftrl(_RowOptimizer):
    def _update(self, table: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[table]):
            state.update(accumulator=torch.full_like(table, _FIRST_SUM), linear=torch.zeros_like(table))
        root_before = state["accumulator"][rows].sqrt()
        root = state["accumulator"].index_add_(0, rows, gradient.square())[rows].sqrt()
        linear = state["linear"].index_add_(0, rows, group["lr"] * gradient - (root - root_before) * table[rows])[rows]
        table[rows] = -torch.nn.functional.softshrink(linear, group["lr"] * group["l1"]) / root
