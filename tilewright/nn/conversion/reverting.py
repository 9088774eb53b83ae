"""Gives each converted module its class back."""

from __future__ import annotations

from typing import TypeVar

from torch.nn import Module

Model = TypeVar("Model", bound=Module)
# Set on each module that was swapped. A layer that was built as one of ours may be using what its twin lacks.
SWAPPED = "_swapped_by_tilewright"


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Layers that were built as ours stay ours."""
    if not isinstance(model, Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    for module in model.modules():
        if vars(module).pop(SWAPPED, False):
            module.__class__ = _original(type(module))
    return model


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tilewright.")


def _original(cls: type) -> type:
    if _is_ours(cls):
        # A layer that has since been given an activation has no twin.
        return next((base for base in cls.__mro__ if not _is_ours(base) and base not in Module.__mro__), cls)
    # Parametrization and FSDP put a class of their own in front.
    bases = tuple(map(_original, cls.__bases__))
    return cls if bases == cls.__bases__ else type(cls)(cls.__name__, bases, dict(vars(cls)))
