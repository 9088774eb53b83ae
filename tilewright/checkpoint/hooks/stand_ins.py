"""The tensors that hooks find in a state dict. Most hooks only move them about, and then nothing is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_PROPERTIES = "shape dtype device ndim layout requires_grad is_meta is_cpu is_cuda is_sparse is_quantized".split()
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex __len__".split()
# What torch can answer without a tensor's values.
NEEDS_NO_VALUES = frozenset(
    [*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)]
)


class StandIn(Tensor):
    """Turns into a plain tensor when its values are first used. Copying it to its `destination` does nothing."""

    read: Callable[[], Tensor]
    destination: Tensor | None

    @staticmethod
    def of(
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        read: Callable[[], Tensor],
        destination: Tensor | None = None,
    ) -> StandIn:
        stand_in = without_memory(shape, dtype, device).as_subclass(StandIn)
        stand_in.read, stand_in.destination = read, destination
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if is_delivered(func, args):
            return args[0]
        _realize_all([args, kwargs])
        return func(*args, **kwargs or {})


def without_memory(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(tuple(shape))


def is_delivered(func: Any, args: Sequence[Any]) -> bool:
    return func is Tensor.copy_ and len(args) > 1 and isinstance(args[1], StandIn) and args[1].destination is args[0]


def realized(value: Any) -> Any:
    """The same object, which has its values now if it was a stand-in."""
    if isinstance(value, StandIn):
        values = value.read().detach().to(value.device, copy=True)
        del value.read, value.destination
        value.__class__ = Tensor  # type: ignore[assignment]
        value.data = values
    return value


def _realize_all(value: Any) -> None:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _realize_all(each)
    else:
        realized(value)
