"""Tells which layers of a model are ours."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from tilewright.common.text import format_table
from tilewright.nn.batch_norm_handle import Handle
from tilewright.nn.conversion import formulas, fusion
from tilewright.nn.conversion.causal_loss import FusedLoss
from tilewright.nn.conversion.derived import Derived
from tilewright.nn.conversion.planning import Verdict, judge

Status = Literal["ours", "convertible", "left"]
_STATUSES = ("ours", "convertible", "left")
_IDLE = (torch.nn.Sequential, torch.nn.Identity)


@dataclass(frozen=True)
class Layer:
    """`reason` says why it is not ours. A tied parameter counts for the first layer that has it."""

    name: str
    kind: str
    status: Status
    reason: str | None
    parameters: int
    fused: bool


class Coverage(Mapping[str, Layer]):
    """Layers by name. It prints as a table in which layers of one kind and fate share a row."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = {layer.name: layer for layer in layers}

    def __getitem__(self, name: str) -> Layer:
        return self._layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    @property
    def ours(self) -> list[str]:
        return [name for name, layer in self.items() if layer.status == "ours"]

    @property
    def not_ours(self) -> dict[str, str]:
        """The reason for each name."""
        return {name: layer.reason for name, layer in self.items() if layer.reason is not None}

    def __repr__(self) -> str:
        groups: dict[tuple[str, str, str], list[Layer]] = {}
        for layer in sorted(self.values(), key=lambda layer: _STATUSES.index(layer.status)):
            note = layer.reason or ("fused" if layer.fused else "")
            groups.setdefault((layer.status, layer.kind, note), []).append(layer)
        rows = [
            (status, kind, len(group), f"{sum(each.parameters for each in group):,}", group[0].name or "(model)", note)
            for (status, kind, note), group in groups.items()
        ]
        table = format_table(("status", "layer", "count", "parameters", "first", "note"), rows)
        ours, total = sum(self[name].parameters for name in self.ours), sum(each.parameters for each in self.values())
        return f"{table}\nOurs: {len(self.ours)} of {len(self)} layers, {ours:,} of {total:,} parameters"


def coverage(model: Module) -> Coverage:
    """Which layers are ours, which `convert` would swap, and why it leaves the rest. The model is not changed.

    Functions that a module's `forward` calls, such as attention or a residual sum, are not layers and stay torch's.
    """
    verdicts, fused = judge(model), _fused_now(model)
    inner = {id(part) for each in model.modules() if is_parametrized(each) for part in _parametrizations(each)}
    inner |= {id(each) for each in model.modules() if isinstance(each, Handle)}
    counted: set[int] = set()
    layers = []
    for name, module in model.named_modules():
        owners = [module, *_parametrizations(module)]
        own = {id(each): each for owner in owners for each in owner.parameters(recurse=False)}
        if id(module) in inner or not (own or _computes(module, verdicts[id(module)])):
            continue
        size = sum(each.numel() for key, each in own.items() if key not in counted and not _is_unset(each))
        counted.update(own)
        kind = module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
        layers.append(Layer(name, str(kind), *_status(verdicts[id(module)]), size, id(module) in fused))
    return Coverage(layers)


def _computes(module: Module, verdict: Verdict) -> bool:
    """Of a module without parameters. A parent only calls its children, unless we have or had a formula for it."""
    if isinstance(module, _IDLE) or type(module).forward is Module.forward:
        return False
    if any(not isinstance(child, Handle) for child in module.children()):
        return isinstance(module, Derived) or verdict.becomes is not None or verdict.was_tried
    return True


def _status(verdict: Verdict) -> tuple[Status, str | None]:
    if verdict.becomes:
        return "convertible", "convert() can swap it"
    return ("left", verdict.reason) if verdict.reason else ("ours", None)


def _is_unset(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, torch.nn.UninitializedParameter)


def _parametrizations(module: Module) -> list[Module]:
    return list(module.get_submodule("parametrizations").modules()) if is_parametrized(module) else []


def _fused_now(model: Module) -> set[int]:
    parents = [each for each in model.modules() if isinstance(each, fusion.Sequential)]
    pairs = [pair for parent in parents for pair in itertools.pairwise(parent)]
    fused = {id(each) for pair in pairs if fusion.fused_activation(*pair) for each in pair}
    for each in model.modules():
        if isinstance(each, formulas.Formula) and (activation := formulas.absorbed_by(each)) is not None:
            fused |= {id(each), id(activation)}
        elif isinstance(each, FusedLoss):
            fused |= {id(each), id(each.get_output_embeddings())}  # type: ignore[operator]
    return fused
