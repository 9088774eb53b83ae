"""Classes made at run time, for modules whose own class must stay among their bases."""

from __future__ import annotations

import copyreg
import functools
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
    return type(name, (Derived, *bases), {"_recipe": (name, *bases), "__module__": __name__})


def blank_instance(name: str, *bases: type) -> Any:
    """Pickles refer to this function by its name and module."""
    return object.__new__(derive(name, *bases))
