"""A layer of ours runs its twin's code for tools that must see torch's operators, and for tensors that we refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.embedding import ID_DTYPES
from tilewright.runtime.torch_private import are_functorch_transforms_active, forward_ad_level

_PLAIN = (Tensor, Parameter)


def is_foreign(layer: Module, input: Any, *, of_ids: bool = False) -> bool:
    """Whether this call is one for the twin. Reading `layer.weight` could run a parametrization a second time."""
    if not is_plain(input, ID_DTYPES if of_ids else FLOAT_DTYPES):
        return True
    for parameter in layer._parameters.values():
        if parameter is not None and (type(parameter) not in _PLAIN or parameter.dtype not in FLOAT_DTYPES):
            return True
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting() or are_functorch_transforms_active()
    return torch.jit.is_tracing() or are_functorch_transforms_active() or forward_ad_level() >= 0


def is_plain(x: Any, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> bool:
    """No subclass, no tracer's proxy, dense, and on a device that we have."""
    if type(x) not in _PLAIN or x.dtype not in dtypes or x.layout != torch.strided or x.is_nested:
        return False
    return bool(x.is_cpu or x.is_cuda or x.is_meta)


def as_twin(layer: Module, twin: type[Module], input: Any, *others: Any) -> Any:
    """`torch.fx` keeps torch's own layers whole, so it gets one node for ours too."""
    if isinstance(input, torch.fx.Proxy) and _is_stock(layer):
        tracer: Any = input.tracer
        if path := tracer.path_of_module(layer):
            return tracer.create_proxy("call_module", path, (input, *others), {})
    return twin.forward(layer, input, *others)


def _is_stock(layer: Module) -> bool:
    """A user's subclass is traced through, with whatever its own forward adds."""
    homes = ("tilewright.", "torch.nn.", "builtins")
    return all(cls.__module__.startswith(homes) for cls in type(layer).__mro__)
