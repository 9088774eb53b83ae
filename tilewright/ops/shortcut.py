"""Call an operator's code directly when the dispatcher would do just that, at a fraction of the dispatcher's cost."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import index
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _dispatch_keys,
    _dispatch_tls_is_dispatch_key_excluded,
    _dispatch_tls_local_include_set,
    _is_torch_function_mode_enabled,
)
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from tilewright.runtime.cpu.replay import Replays

Function = TypeVar("Function", bound=Callable[..., Any])


def _bits(*names: str) -> int:
    return functools.reduce(int.__or__, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in names))


# Any other key of a tensor or of the thread, such as a mode, a tracer or a lazy negation, has work to do first.
_UNUSUAL_KEYS = ~_bits(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
)
# For each type of a schema, the Python types that it takes here, and what the dispatcher would turn each into.
_CONVERSIONS: dict[str, dict[type, Callable[[Any], Any] | None]] = {
    "Tensor": {torch.Tensor: None, torch.nn.Parameter: None},
    "int": {int: None},
    "float": {float: None, int: float},
    "bool": {bool: None},
    "str": {str: None},
    "ScalarType": {torch.dtype: None},
    "List[int]": dict.fromkeys((list, tuple, torch.Size), lambda sizes: list(map(index, sizes))),
    "List[bool]": dict.fromkeys((list, tuple), lambda flags: list(map(bool, flags))),
}


class _Plan(NamedTuple):
    tensors: list[int]
    conversions: list[tuple[int, Callable[[Any], Any]]]
    run: Callable[..., Any]


def _plan(schema: Any, run: Callable[..., Any], types: tuple[type, ...]) -> _Plan | None:
    if len(types) != len(schema.arguments):
        return None
    plan = _Plan([], [], run)
    frozen: list[tuple[int, Callable[[Any], Any]]] = []
    for position, (argument, given) in enumerate(zip(schema.arguments, types, strict=True)):
        declared = str(argument.real_type).replace("SymInt", "int")
        if declared.startswith("Optional["):
            if given is NoneType:
                continue
            declared = declared.removeprefix("Optional[")[:-1]
        if given not in _CONVERSIONS.get(declared, ()):
            return None
        if declared == "Tensor":
            plan.tensors.append(position)
        elif convert := _CONVERSIONS[declared][given]:
            plan.conversions.append((position, convert))
        if declared == "float" or declared.startswith("List"):
            # As keys, floats would confuse 0.0 with -0.0.
            frozen.append((position, float.hex if declared == "float" else tuple))
    return plan if schema.is_mutable else plan._replace(run=Replays(run, plan.tensors, frozen).call)


def hidden_from_dynamo(function: Function) -> Function:
    """After a graph break, Dynamo would trace into a launcher. `torch.compiler.disable` takes seconds to import."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def add_shortcut(operator: Any, run: Callable[..., Any], record: Callable[..., Any] | None) -> None:
    """`record(*args, run)` runs it under autograd. Tracers still see the operator itself."""
    dispatch = operator._op
    plan_for = functools.lru_cache(maxsize=256)(functools.partial(_plan, operator._schema, run))

    @hidden_from_dynamo
    def call(*args: Any, **keywords: Any) -> Any:
        plan = plan_for(tuple(map(type, args)))
        if (
            plan is None
            or keywords
            or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
            or _is_torch_function_mode_enabled()
            or _profiler_enabled()
            or forward_ad._current_level >= 0
        ):
            return dispatch(*args, **keywords)
        needs_graph = False
        for position in plan.tensors:
            if _dispatch_keys(tensor := args[position]).raw_repr() & _UNUSUAL_KEYS:
                return dispatch(*args)
            needs_graph = needs_graph or tensor.requires_grad
        values: Any = args
        if plan.conversions:
            values = list(args)
            for position, convert in plan.conversions:
                values[position] = convert(values[position])
        if not (needs_graph and torch.is_grad_enabled()):
            return plan.run(*values)
        if record is None or _dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality):
            return dispatch(*args)
        return record(*values, plan.run)

    operator._op = call
