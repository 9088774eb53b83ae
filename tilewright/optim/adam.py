"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.common.state_names import MASTER, MOMENTS
from tilewright.ops.optim import adam_
from tilewright.optim.fused import FusedOptimizer, local_tensors, tensor_and_number
from tilewright.optim.wide_state import widened, zero_state

_AMSGRAD_MOMENTS = (*MOMENTS, "max_exp_avg_sq")


def _moments_in(group: dict[str, Any]) -> tuple[str, ...]:
    return _AMSGRAD_MOMENTS if group.get("amsgrad") else MOMENTS


def _first_state(param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    is_wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    step = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32, device=param.device)
    return {"step": step} | {name: zero_state(param) for name in _moments_in(group)}


class AdamUpdate(FusedOptimizer):
    """Adam's update of dense parameters, which the sparse optimizers use too."""

    def _update(
        self, group: dict[str, Any], params: list[Tensor], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        grads = self._gradients(params)
        names = _moments_in(group)
        states = [self._state_of(param, names, group) for param in params]
        moments = [
            local_tensors([state[name] for state in states]) if name in names else [] for name in _AMSGRAD_MOMENTS
        ]
        tensors, numbers = zip(*map(tensor_and_number, (group["lr"], *group["betas"])), strict=True)
        adam_(
            local_tensors(params),
            grads,
            *moments,
            [state["step"] for state in states],
            self._masters(params),
            *tensors,
            *numbers,
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(group["decoupled_weight_decay"]),
            bool(group["maximize"]),
            grad_scale,
            found_inf,
        )

    def _state_of(self, param: Tensor, moments: tuple[str, ...], group: dict[str, Any]) -> dict[str, Tensor]:
        """The step count lives on the parameter's device, as in torch's fused Adam. A loaded one may not be there."""
        state = self.state[param]
        if not state:
            state.update(_first_state(param, group))
        elif state["step"].device != param.device:
            state["step"] = state["step"].to(param.device)
        for name in moments:
            widened(param, state, name)
        return state

    def _accept_state(self, param: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        """A checkpoint may hold a master alone, and torch's Adam takes any state for a whole one."""
        super()._accept_state(param, state, group)
        if state.keys() == {MASTER}:
            state.update(_first_state(param, group))


class Adam(AdamUpdate, torch.optim.Adam):
    """`torch.optim.Adam`, in one pass over many parameters a launch."""


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, in one pass over many parameters a launch."""
