"""The state of a 16-bit parameter is float32, and includes a master weight that keeps what rounding would lose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.common.state_names import MASTER

_WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.complex32: torch.complex64}

States = Mapping[Tensor, dict[str, Any]]


def zero_state(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=_WIDER.get(param.dtype))


def widened(param: Tensor, state: dict[str, Any], name: str) -> Tensor:
    """An entry may come from torch's optimizer, or from before the parameter was cast. It is converted once."""
    entry, dtype = state[name], _WIDER.get(param.dtype, param.dtype)
    if entry.dtype != dtype:
        entry = state[name] = entry.to(dtype)
    return entry


def masters_of(params: Sequence[Tensor], states: States) -> list[Tensor]:
    """One for each parameter that needs it. The kernels notice where a weight has been changed behind its master."""
    masters = []
    for param in params:
        if param.dtype in _WIDER:
            state = states[param]
            if MASTER not in state:
                state[MASTER] = param.detach().to(_WIDER[param.dtype])
            masters.append(widened(param, state, MASTER))
    return masters


def drop_idle_master(param: Tensor, state: dict[str, Any]) -> None:
    """A wide parameter is its own master."""
    if param.dtype not in _WIDER:
        state.pop(MASTER, None)


def unrounded(param: Tensor, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """The entries of a saved state that torch's `load_state_dict` rounds to 16 bits, as they should be."""
    if param.dtype not in _WIDER:
        return {}
    return {
        name: entry.to(param.device, _WIDER[param.dtype])
        for name, entry in saved.items()
        if name != "step" and isinstance(entry, Tensor) and (entry.is_floating_point() or entry.is_complex())
    }
