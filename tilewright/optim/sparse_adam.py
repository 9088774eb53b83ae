"""SparseAdam and SparseAdamAsync."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tilewright.common.state_names import MOMENTS
from tilewright.ops.row_updates import adam_rows_, async_adam_rows_, async_rmsprop_rows_
from tilewright.optim.adam import AdamUpdate
from tilewright.optim.sparse import SparseOptimizer

_AS_ADAMW = {"amsgrad": False, "decoupled_weight_decay": True, "fused": None}


class _AdamOnRows(SparseOptimizer, AdamUpdate):
    def _initial_state(self, group: dict[str, Any]) -> dict[str, float]:
        return dict.fromkeys(MOMENTS, 0.0)

    def _settings(self, group: dict[str, Any], are_hashed: bool) -> list[Any]:
        return [*group["betas"], group["eps"], group["weight_decay"]]

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ValueError(f"Invalid betas value: {group['betas']}")

    def _update_dense(self, group: dict[str, Any], params: list[Tensor], unscale: float) -> None:
        self._update(group | _AS_ADAMW, params, getattr(self, "grad_scale", None), None)

    def _state_of(self, param: Tensor, moments: tuple[str, ...], group: dict[str, Any]) -> dict[str, Tensor]:
        """A table's gradient turns dense when a tied layer uses it too."""
        state = self.state[param]
        if state and not isinstance(state["step"], Tensor):
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32)
        return super()._state_of(param, moments, group)


class SparseAdam(_AdamOnRows, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, in one pass over the touched rows.

    It also takes hash tables, 16-bit tables, and parameters with dense gradients, which it updates as AdamW does.
    `weight_decay` is decoupled, and in a table shrinks only the touched rows.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize)
        self._add_defaults(weight_decay=weight_decay)

    def _row_operator(self, group: dict[str, Any]) -> Any:
        return adam_rows_


class SparseAdamAsync(_AdamOnRows, torch.optim.SparseAdam):
    """DeepRec's variant of `SparseAdam`. A table's step count advances only when its gradient has at least one id.

    With `sparse_rmsprop`, tables take RMSprop with momentum, which has no bias correction.
    """

    _counts_empty_gradients = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0.0,
        sparse_rmsprop: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize)
        self._add_defaults(weight_decay=weight_decay, sparse_rmsprop=sparse_rmsprop)

    def _row_operator(self, group: dict[str, Any]) -> Any:
        return async_rmsprop_rows_ if group["sparse_rmsprop"] else async_adam_rows_
