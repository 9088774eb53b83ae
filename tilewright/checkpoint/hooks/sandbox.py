"""Lets a model's own code run on it, and leaves the model as it was."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from tilewright.checkpoint.hooks.stand_ins import NEEDS_NO_VALUES, is_delivered, realized


class Copies(TorchFunctionMode):
    """While this is entered, whatever uses the values of a guarded tensor gets a copy, made at the first such use."""

    def __init__(self) -> None:
        super().__init__()
        self._guarded: dict[int, Tensor] = {}
        self._copies: dict[int, Tensor] = {}
        self._writes: dict[int, Callable[[Tensor], object]] = {}

    def guard(self, tensor: Tensor) -> None:
        self._guarded[id(tensor)] = tensor

    def write_later(self, tensor: Tensor, write: Callable[[Tensor], object]) -> None:
        """`write` gets the copy, and only if its values are used from now on."""
        self.guard(tensor)
        self._writes[id(tensor)] = write

    def latest(self, tensor: Tensor) -> Tensor:
        """The copy of `tensor` if there is one, since the code may have changed its shape or dtype."""
        return self._copies.get(id(tensor), tensor)

    def was_used(self, tensor: Tensor) -> bool:
        """Whether the code may have given `tensor` values of its own, since the last `write_later`."""
        return id(tensor) not in self._writes and (id(tensor) in self._copies or id(tensor) not in self._guarded)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES:
            return func(self.latest(args[0]), *args[1:], **kwargs or {})
        if is_delivered(func, args):
            return args[0]
        return func(*self._redirected(args), **self._redirected(kwargs or {}))

    def _redirected(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._redirected, value))
        if type(value) is dict:
            return {name: self._redirected(each) for name, each in value.items()}
        if id(realized(value)) not in self._guarded:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = _copy_of(value)
        if write := self._writes.pop(id(value), None):
            write(self._copies[id(value)])
        return self._copies[id(value)]


@contextlib.contextmanager
def sandbox(model: Module) -> Iterator[Copies]:
    """Puts back the attributes of all modules, what their containers hold, and the attributes of objects there.

    Tensors are safe only while the `Copies` are entered.
    """
    copies = Copies()
    containers: dict[int, tuple[Any, Any]] = {}
    arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    lazy: list[tuple[Tensor, type]] = []

    def note(value: Any, into_objects: bool) -> None:
        if isinstance(value, dict | list | set):
            if id(value) not in containers:
                held = list(value.items() if isinstance(value, dict) else value)
                containers[id(value)] = value, held
                for each in value.values() if isinstance(value, dict) else held:
                    note(each, into_objects)
        elif isinstance(value, Tensor):
            copies.guard(value)
            if is_lazy(value):
                lazy.append((value, type(value)))
        elif type(value) is np.ndarray:
            # Only the modules' own: another object may hold a whole data set.
            if into_objects and value.flags.writeable and id(value) not in arrays:
                arrays[id(value)] = value, value.copy()
        elif isinstance(value, tuple):
            for each in value:
                note(each, into_objects)
        elif into_objects and not isinstance(value, Module | type | types.ModuleType):
            # No deeper: from there on lie trainers, loggers and much else that other threads use.
            note(getattr(value, "__dict__", None), False)

    classes = [(module, type(module)) for module in model.modules()]
    for module, _ in classes:
        note(vars(module), True)
    note([*model.parameters(), *model.buffers()], False)
    try:
        with torch.random.fork_rng(devices=[]):
            yield copies
    finally:
        for container, held in containers.values():
            _put_back(container, held)
        for array, before in arrays.values():
            array[...] = before
        for each, kind in (*classes, *lazy):
            if type(each) is not kind:
                each.__class__ = kind


def _copy_of(tensor: Tensor) -> Tensor:
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device) if is_lazy(tensor) else tensor.detach().clone()
    return copy.requires_grad_(tensor.requires_grad)


def _put_back(container: Any, held: list[Any]) -> None:
    if isinstance(container, dict):
        if len(container) == len(held) and all(key in container and container[key] is each for key, each in held):
            return
    elif len(container) == len(held) and all(now is before for now, before in zip(container, held, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(held))
    elif isinstance(container, list):
        container.extend(held)
    else:
        container.update(held)
