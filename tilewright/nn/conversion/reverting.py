"""Gives each converted module its class back."""

from __future__ import annotations

import inspect
from typing import TypeVar

from torch.nn import Module

from tilewright.nn.conversion import fusion

Model = TypeVar("Model", bound=Module)
# Set on each module that was swapped. A layer that was built as one of ours may be using what its twin lacks.
SWAPPED = "_swapped_by_tilewright"


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Layers that were built as ours stay ours."""
    if not isinstance(model, Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    for module in map(_unaliased, model.modules()):
        # A slice of a converted Sequential has its class, and not its mark.
        if vars(module).pop(SWAPPED, False) or isinstance(module, fusion.Sequential):
            module.__class__ = original_class(type(module))
    return model


def _unaliased(module: Module) -> Module:
    """`MixedPrecision` may share a model's attributes, and then hides it from `modules`."""
    inner = inspect.getattr_static(module, "module", None) and module.module
    return inner if isinstance(inner, Module) and vars(inner) is vars(module) else module


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tilewright.") or "_recipe" in vars(cls)


def original_class(cls: type) -> type:
    if _is_ours(cls):
        # A layer that has since been given an activation has no twin.
        return next((base for base in cls.__mro__ if not _is_ours(base) and base not in Module.__mro__), cls)
    # Parametrization and FSDP put a class of their own in front.
    bases = tuple(map(original_class, cls.__bases__))
    return cls if bases == cls.__bases__ else type(cls)(cls.__name__, bases, dict(vars(cls)))
