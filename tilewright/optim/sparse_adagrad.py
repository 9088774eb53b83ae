"""SparseAdagrad and SparseFtrl, which divide by the root of a running sum of squared gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from tilewright.common.state_names import FTRL_STATE, ROW_SUM, SUM, state_shape
from tilewright.ops.descent import adagrad_rows_, ftrl_rows_
from tilewright.optim.row_update import RowUpdate
from tilewright.optim.sparse import SparseOptimizer


def _left_out_of_sums(group: dict[str, Any], update: RowUpdate) -> float:
    """A hash table's sums start at zero, where a plain table's start at the initial value."""
    return 0.0 if update.row_keys is None else group["initial_accumulator_value"]


class SparseAdagrad(SparseOptimizer):
    """`torch.optim.Adagrad` on the touched rows of plain and hash tables, and on all rows of a dense gradient.

    With `rowwise`, a row keeps one sum, of its squares' means. `weight_decay` is decoupled.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        rowwise: bool = False,
        maximize: bool = False,
    ) -> None:
        decays = dict(lr_decay=lr_decay, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, dict(lr=lr, **decays, eps=eps, rowwise=rowwise, maximize=maximize))

    def _initial_state(self, group: dict[str, Any]) -> dict[str, float]:
        return {ROW_SUM if group["rowwise"] else SUM: group["initial_accumulator_value"]}

    def _accept_state(self, param: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        """Torch's Adagrad has a sum for each element, and no `rowwise`."""
        super()._accept_state(param, state, group)
        if group.get("rowwise", self.defaults["rowwise"]) and SUM in state:
            sums = state.pop(SUM)
            means = sums.flatten(1).mean(1) if sums.ndim > 1 else sums
            state[ROW_SUM] = means.reshape(state_shape(ROW_SUM, param.shape))

    def _update_rows(self, group: dict[str, Any], update: RowUpdate) -> None:
        rate = float(group["lr"]) / (1 + (update.step - 1) * group["lr_decay"])
        shrink, initial = 1 - rate * group["weight_decay"], _left_out_of_sums(group, update)
        adagrad_rows_(*update[:-1], [update.grad_factor, shrink, rate, group["eps"], initial])


class SparseFtrl(SparseOptimizer):
    """FTRL-Proximal on the touched rows of plain and hash tables. `l1` makes weights exactly zero."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        maximize: bool = False,
    ) -> None:
        penalties = dict(l1=l1, l2=l2, beta=beta, initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, dict(lr=lr, **penalties, maximize=maximize))

    def _initial_state(self, group: dict[str, Any]) -> dict[str, float]:
        return dict(zip(FTRL_STATE, (group["initial_accumulator_value"], 0.0), strict=True))

    def _update_rows(self, group: dict[str, Any], update: RowUpdate) -> None:
        rate = float(group["lr"])
        threshold, damping = rate * group["l1"], group["beta"] + rate * group["l2"]
        ftrl_rows_(*update[:-1], [update.grad_factor, rate, threshold, damping, _left_out_of_sums(group, update)])
