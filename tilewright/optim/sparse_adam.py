"""SparseAdam and SparseAdamAsync."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tilewright.ops.sparse_adam import adam_rows_, async_adam_rows_, async_rmsprop_rows_
from tilewright.optim.sparse import SparseOptimizer


class SparseAdam(SparseOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, in one pass over the touched rows.

    It also takes hash tables, 16-bit tables, and parameters with dense gradients, which it updates as AdamW does.
    `weight_decay` is decoupled, and in a table shrinks only the touched rows.
    """

    _counts_empty_gradients = True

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


class SparseAdamAsync(SparseOptimizer, torch.optim.SparseAdam):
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
