"""Checks of what a caller passes to `FlexCheckpoint`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.live import LiveModel, Model
from tilewright.checkpoint.rules.parsing import parse_rules
from tilewright.checkpoint.rules.patterns import Patterns, PatternSet
from tilewright.checkpoint.selection import Selection
from tilewright.checkpoint.wrappers import is_instance

Optimizers = Optimizer | Sequence[Optimizer] | None
Rules = Sequence[str] | str | os.PathLike[str] | None
Device = torch.device | str | int | None


class Request:
    """The arguments of a load, checked. An export makes one for the load that it runs backwards."""

    def __init__(
        self,
        model: Model,
        rules: Rules,
        selection: Selection,
        strict: bool,
        cast: bool,
        optimizer: Optimizers = None,
        state: Mapping[str, Any] | None = None,
        reset_state: Patterns = None,
        device: Device = None,
        rng: bool | None = None,
    ) -> None:
        self.model, self.optimizers, self.state = LiveModel(model), optimizer_list(optimizer), stateful_objects(state)
        self.rules, self.selection = parse_rules(rules), selection
        self.reset_state = PatternSet(reset_state, "reset_state")
        self.strict, self.cast, self.device, self.rng = strict, cast, _usable_device(device), rng


def optimizer_list(optimizers: Optimizers) -> list[Optimizer]:
    listed = [] if optimizers is None else list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    checked = []
    for each in listed:
        if not isinstance(each, Optimizer):
            raise CheckpointError(f"Expected an optimizer, not a {type(each).__name__}. Other objects go in `state`")
        if is_instance(each, "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"):
            raise CheckpointError("ZeroRedundancyOptimizer hides its state. Shard it with FSDP2's fully_shard instead")
        checked.append(each)
    return checked


def stateful_objects(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise CheckpointError(f"`state` must map names to objects, and is a {type(state).__name__}")
    for name, each in (state or {}).items():
        if not isinstance(name, str):
            raise CheckpointError(f"The names in `state` must be strings, and {name!r} is not")
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise CheckpointError(
                f"state[{name!r}] is a {type(each).__name__}, which lacks state_dict() or load_state_dict(). "
                "Plain values go in `extra`"
            )
    return state or {}


def named_devices(device: Device) -> list[torch.device]:
    """The device, or nothing if it is invalid. `Request` reports that, so that all ranks hear of it."""
    try:
        return [] if device is None else [torch.device(device)]
    except (RuntimeError, TypeError):
        return []


def _usable_device(device: Device) -> torch.device | None:
    if device is None:
        return None
    try:
        probe = torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise CheckpointError(f"Cannot load onto the device {device!r}: {error}") from error
    if probe.is_meta:
        raise CheckpointError("Cannot load onto the meta device, which holds no values")
    return probe.device
