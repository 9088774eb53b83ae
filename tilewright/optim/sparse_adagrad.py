"""SparseAdagrad and SparseFtrl, which divide by the root of a running sum of squared gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from tilewright.common.state_names import FTRL_STATE, ROW_SUM, SUM, state_shape
from tilewright.ops.row_updates import adagrad_rows_, ftrl_rows_, rowwise_adagrad_rows_
from tilewright.optim.sparse import SparseOptimizer


def _left_out_of_sums(group: dict[str, Any], are_hashed: bool) -> float:
    """A hash table's sums start at zero, where a plain table's start at the initial value."""
    return group["initial_accumulator_value"] if are_hashed else 0.0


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

    def _row_operator(self, group: dict[str, Any]) -> Any:
        return rowwise_adagrad_rows_ if group["rowwise"] else adagrad_rows_

    def _settings(self, group: dict[str, Any], are_hashed: bool) -> list[Any]:
        return [group["lr_decay"], group["weight_decay"], group["eps"], _left_out_of_sums(group, are_hashed)]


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

    def _row_operator(self, group: dict[str, Any]) -> Any:
        return ftrl_rows_

    def _settings(self, group: dict[str, Any], are_hashed: bool) -> list[Any]:
        return [group["l1"], group["l2"], group["beta"], _left_out_of_sums(group, are_hashed)]
