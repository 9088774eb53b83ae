"""Classes made at run time, for modules whose own class must stay among their bases."""

from __future__ import annotations

import copyreg
import functools
import inspect
from typing import Any, SupportsIndex

import torch


class Derived(torch.nn.Module):
    """Pickle cannot find such a class by name, so an instance is stored with the recipe for it."""

    _recipe: tuple[Any, ...]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(2)
        make, arguments, *state = reduced
        if make is copyreg.__newobj__ and arguments == (derive(*self._recipe),):  # type: ignore[attr-defined]
            return blank_instance, self._recipe, *state
        return make, arguments, *state


def derive(name: str, *bases: type) -> type:
    """It takes the original's name, by which libraries such as transformers recognise layers."""
    return _derived(name, bases)


@functools.cache
def _derived(name: str, bases: tuple[type, ...]) -> type:
    return type(name, (Derived, *bases), {"_recipe": (name, *bases), "__module__": __name__} | _renaming(bases))


def _renaming(bases: tuple[Any, ...]) -> dict[str, Any]:
    """A forward pass that takes its one input by the original's name for it, if ours has another."""
    ours, own = bases[0].forward, bases[-1].forward
    (_, *our_names), (_, *own_names) = (inspect.signature(each).parameters for each in (ours, own))
    is_adapter = bases[0].__module__.startswith("tilewright.") and not issubclass(bases[0], bases[-1])
    if not is_adapter or len(our_names) != 1 or len(own_names) != 1 or our_names == own_names:
        return {}

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if own_names[0] in keywords:
            args = (*args, keywords.pop(own_names[0]))
        return ours(self, *args, **keywords)

    return {"forward": forward}


def blank_instance(name: str, *bases: type) -> Any:
    """Pickles refer to this function by its name and module."""
    return object.__new__(derive(name, *bases))
