"""Users' own classes, which `convert` swaps once it has checked them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module

from tilewright.nn.conversion.probing import are_close
from tilewright.nn.deferring import is_foreign

Class = TypeVar("Class", bound=type[Module])


class Replacement(NamedTuple):
    forward: Callable[..., Any]
    example: Callable[[Any], Sequence[Any]]


REGISTERED: dict[type, Replacement | None] = {}


def register(
    cls: Class, forward: Callable[..., Any] | None = None, *, example: Callable[[Any], Sequence[Any]] | None = None
) -> Class:
    """Has `convert` swap instances of `cls`, and returns the class, so that it also serves as a decorator.

    With the class alone, `convert` tries the formulas that it knows: norms and gated layers. Otherwise
    `forward(module, *inputs)` takes the place of the class's own, if the two agree on the inputs `example(module)`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Module)):
        raise TypeError(f"register takes a subclass of torch.nn.Module, not {cls!r}")
    if (forward is None) != (example is None):
        raise TypeError("register needs forward and example together: convert checks the one on the other")
    REGISTERED[cls] = None if forward is None or example is None else Replacement(forward, example)
    return cls


class Registered(Module):
    """A copy that is unpickled where nobody has registered its class runs that class's own code."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        replacement = next((REGISTERED[cls] for cls in type(self).__mro__ if cls in REGISTERED), None)
        if replacement is None or not inputs or is_foreign(self, inputs[0]):
            return super().forward(*inputs, **keywords)
        return replacement.forward(self, *inputs, **keywords)


def disagreement(module: Module, replacement: Replacement) -> str | None:
    """Both run in evaluation mode, on copies that share the module's parameters."""
    if any(each.is_meta for each in module.parameters()):
        return "its registered forward cannot be checked on the meta device"
    with torch.random.fork_rng([]), torch.no_grad():
        inputs, results = replacement.example(module), []
        for function in (type(module).forward, replacement.forward):
            twin = copy.deepcopy(module, {id(each): each for each in module.parameters()}).eval()
            output = function(twin, *copy.deepcopy(inputs))
            results.append([x for x in (output if isinstance(output, tuple) else [output]) if torch.is_tensor(x)])
    expected, found = results
    agree = expected and len(found) == len(expected) and all(map(are_close, found, expected))
    return None if agree else "its registered forward gives other results than its own"
