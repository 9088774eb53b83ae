"""Stochastic gradient descent."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.optim import sgd_
from tilewright.ops.row_updates import sgd_rows_
from tilewright.optim.fused import FusedOptimizer, local_tensors, tensor_and_number
from tilewright.optim.row_update import RowUpdates
from tilewright.optim.wide_state import widened, zero_state
from tilewright.tables.journal import run_together
from tilewright.tables.protection import unprotected
from tilewright.tables.store import Store
from tilewright.tables.table import tables_by_weight


def _is_sparse(param: Tensor) -> bool:
    with unprotected():
        return param.grad is not None and param.grad.is_sparse


def _stores_of(params: list[Tensor]) -> dict[int, Store]:
    tables = tables_by_weight()
    return {id(param): tables[id(param)].store for param in params if id(param) in tables} if tables else {}


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, in one pass over many parameters a launch. It takes sparse gradients and hash tables too."""

    follows_tables = True
    skipped_last_step = False

    def _update(
        self, group: dict[str, Any], params: list[Tensor], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        moves_all_rows, stores = group["momentum"] or group["weight_decay"], _stores_of(params)
        if any(moves_all_rows or not _is_sparse(store.weight) for store in stores.values()):
            raise RuntimeError(
                "SGD cannot follow a hash table, which grows and reuses its rows, with momentum, weight decay or a "
                "dense gradient. Give the table a group without those, or use a sparse optimizer"
            )
        dense = params
        if not moves_all_rows and (sparse := [param for param in params if _is_sparse(param)]):
            dense = [param for param in params if not _is_sparse(param)]
            self.skipped_last_step = found_inf is not None and bool(found_inf)
            rate = (
                float(group["lr"]) * (-1 if group["maximize"] else 1) / (1 if grad_scale is None else float(grad_scale))
            )
            if not self.skipped_last_step:
                with unprotected():
                    run_together([store.journal for store in stores.values()], self._update_rows, sparse, stores, rate)
        if dense:
            self._update_all_rows(group, dense, grad_scale, found_inf)

    def _update_rows(self, params: list[Tensor], stores: dict[int, Store], rate: float) -> None:
        updates = RowUpdates()
        for param in params:
            step = 0
            if (store := stores.get(id(param))) is not None:
                store.take_back_loans()
                step = store.steps
            elif param.itemsize == 2:
                # Stochastic rounding needs another salt in each step.
                step = self.state[param]["step"] = int(self.state[param].get("step", 0)) + 1
            updates.add(param, store, [], step)
        updates.apply(sgd_rows_, lambda _: [rate])

    def _accept_state(self, param: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        super()._accept_state(param, state, group)
        # Torch keeps the buffer of a sparse gradient sparse.
        if (buffer := state.get("momentum_buffer")) is not None and buffer.is_sparse:
            state["momentum_buffer"] = buffer.to_dense()

    def _dense(self, grad: Tensor) -> Tensor:
        return grad.to_dense()

    def _update_all_rows(
        self, group: dict[str, Any], params: list[Tensor], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        def descend(params: list[Tensor], grads: list[Tensor], dampening: float) -> None:
            buffers = [widened(param, self.state[param], "momentum_buffer") for param in params] if momentum else []
            sgd_(
                local_tensors(params),
                grads,
                local_tensors(buffers),
                self._masters(params),
                *tensor_and_number(group["lr"]),
                momentum,
                dampening,
                float(group["weight_decay"]),
                bool(group["nesterov"]),
                bool(group["maximize"]),
                grad_scale,
                found_inf,
            )

        momentum, grads = float(group["momentum"]), self._gradients(params)
        is_new = [self.state[param].get("momentum_buffer") is None for param in params] if momentum else []
        if not any(is_new):
            descend(params, grads, float(group["dampening"]))
            return
        # A buffer starts as the first gradient, undamped. So a step that is skipped must not leave one behind.
        if group["dampening"] and found_inf is not None and found_inf.item():
            return
        for param in compress(params, is_new):
            self.state[param]["momentum_buffer"] = zero_state(param)
        for chosen, dampening in ((is_new, 0.0), ([not new for new in is_new], float(group["dampening"]))):
            if any(chosen):
                descend(list(compress(params, chosen)), list(compress(grads, chosen)), dampening)
