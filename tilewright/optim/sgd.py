"""Stochastic gradient descent."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.optim import sgd_
from tilewright.optim.fused import FusedOptimizer, local_tensors, tensor_and_number
from tilewright.optim.wide_state import widened, zero_state


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, in one pass over many parameters a launch."""

    def _update(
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
