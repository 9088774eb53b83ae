"""Gives an optimizer its saved state. Torch's `load_state_dict` would round that state to the weights' dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoint.filling import Fill
from tilewright.checkpoint.planning.following import Form, read_entry
from tilewright.checkpoint.planning.optimizers import BETA2_POWER, OptimizerPlan, ParameterPlan
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.tensors import local_tensor
from tilewright.checkpoint.values import Values
from tilewright.common.state_names import MASTER
from tilewright.common.tensors import is_distributed

# State that does not start at zero, and the option that it starts at: Adagrad's and Rprop's.
_STARTS_AT = {"sum": "initial_accumulator_value", "step_size": "lr"}
_BETA1_POWER = "beta1_pow_acc_0"


class OptimizerUpdate:
    """Making one changes nothing. Run its `fills`, then `install` it. `homes` maps a meta parameter to its memory."""

    def __init__(self, plan: OptimizerPlan, homes: Mapping[Tensor, Tensor]) -> None:
        self._plan = plan
        self._homes = homes
        self.fills: list[Fill] = []
        self._states = [self._state_of(each) for each in plan.parameters]

    def install(self) -> None:
        optimizer = self._plan.optimizer
        for number, options in self._plan.options.items():
            group = optimizer.param_groups[number]
            for name, value in options.items():
                is_tensor = isinstance(value, Tensor) and isinstance(group.get(name), Tensor)
                group[name] = value.to(group[name].device) if is_tensor else value
        for each, state in zip(self._plan.parameters, self._states, strict=True):
            if state:
                optimizer.state[each.param] = state
            else:
                optimizer.state.pop(each.param, None)
        # As after torch's own load, this lets the optimizer bring old state and options up to date.
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})

    def _state_of(self, plan: ParameterPlan) -> dict[str, Any]:
        optimizer = self._plan.optimizer
        group = optimizer.param_groups[plan.group] | self._plan.options.get(plan.group, {})
        weight, live = self._homes.get(plan.param, plan.param), optimizer.state.get(plan.param, {})
        state: dict[str, Any] = {}
        for name, (form, entry) in plan.state.items():
            if form is Form.BY_KEY:
                continue
            if form is Form.SCALAR or not isinstance(entry, Values):
                state[name] = _moved(read_entry(entry), weight.device if _on_device(name, group) else None)
                continue
            if _can_reuse(live.get(name), entry, weight):
                state[name] = live[name]
            elif form is Form.LIKE_WEIGHT:
                state[name] = torch.empty_like(weight, dtype=entry.dtype, requires_grad=False)
            else:
                state[name] = torch.empty(entry.shape, dtype=entry.dtype, device=weight.device)
            start = _fresh_rows(name, weight, group) if isinstance(entry, Step) and entry.has_gaps else None
            self.fills.append(Fill(f"{name} of {plan.key}", state[name], entry, start))
        if BETA2_POWER in state and "betas" in group:
            state.pop(_BETA1_POWER, None)
            count = _step_from_power(float(state.pop(BETA2_POWER)), float(group["betas"][1]))
            state.setdefault("step", torch.tensor(count, device=weight.device if _on_device("step", group) else "cpu"))
        if not state and isinstance(optimizer, torch.optim.Adagrad) and "sum" in live:
            # Adagrad makes its state when it is built, and older releases never make it again.
            start_value = group["initial_accumulator_value"]
            state = {"step": torch.zeros_like(live["step"]), "sum": torch.full_like(weight, start_value)}
        return state


def _on_device(name: str, group: dict[str, Any]) -> bool:
    """Where torch keeps a scalar: a step count stays on the CPU unless kernels read it."""
    return name != "step" or bool(group.get("fused") or group.get("capturable"))


def _moved(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.to(device) if isinstance(value, Tensor) and device is not None else value


def _can_reuse(live: object, entry: Values, weight: Tensor) -> bool:
    if not isinstance(live, Tensor) or live.layout != torch.strided:
        return False
    if is_distributed(live) and not is_distributed(weight):
        return False
    return (live.shape, live.dtype, live.device) == (entry.shape, entry.dtype, weight.device)


def _fresh_rows(name: str, weight: Tensor, group: dict[str, Any]) -> Callable[[Tensor], object]:
    if name == MASTER:
        return lambda local: local.copy_(local_tensor(weight))
    return lambda local: local.fill_(float(group.get(_STARTS_AT.get(name, ""), 0)))


def _step_from_power(power: float, beta: float) -> float:
    """Once the power has underflowed, bias correction is over, and any large count serves."""
    if not 0 < beta < 1:
        return 0.0
    power = max(power, torch.finfo(torch.float32).tiny)
    return float(max(round(math.log(power) / math.log(beta)) - 1, 0))
