"""What each module is told about the version that saved it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.rewriting import Supply
from tilewright.checkpoint.planning.transforms import Step, is_renamed_only
from tilewright.checkpoint.storage.manifest import MANIFEST
from tilewright.checkpoint.wrappers import WRAPPER_NAMES


class Versions:
    """A module gets what was saved about it, or else no version, which is what torch gives it.

    But many take no version for their oldest, and would convert values that are up to date: torch's observers reset
    their `eps`. So where the keys look current, a module gets its own version if a rule has done the converting, or
    if nothing was saved and the checkpoint is ours or the module is one of torch's for quantization.
    """

    def __init__(self, contents: Contents, model: LiveModel, supplies: Mapping[str, Supply], absent: set[str]) -> None:
        self._model, self._supplies, self._absent = model, supplies, absent
        self._saved = contents.module_metadata
        self._is_ours = any(file.name == MANIFEST for file in contents.files)

    def of(self, name: str, module: Module) -> dict[str, Any]:
        """`name` is the module's, without wrappers."""
        saved = self._saved.get(self._stored_names.get(name, name))
        is_trusted = self._is_ours or type(module)._load_from_state_dict.__module__.startswith("torch.ao.")
        if name not in self._look_old and (name in self._converted or (saved is None and is_trusted)):
            saved = self._model.module_metadata.get(name)
        return copy.deepcopy(saved or {})

    @functools.cached_property
    def _look_old(self) -> set[str]:
        """The modules that lack a key of their own, or have an unknown one anywhere within."""
        unknown = (key for key in self._supplies if key not in self._model.entries)
        return {_parent(key) for key in self._absent} | {name for key in unknown for name in _ancestors(key)}

    @functools.cached_property
    def _converted(self) -> set[str]:
        return {_parent(key) for key, supply in self._supplies.items() if _is_converted(key, supply)}

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for key, supply in self._supplies.items():
            for stored in supply.stored_keys[:1]:
                for name in _ancestors(key):
                    names.setdefault(name, stored := _parent(stored))
                    while _last(stored) in WRAPPER_NAMES and _last(stored) != _last(name):
                        stored = _parent(stored)
        return names


def _is_converted(key: str, supply: Supply) -> bool:
    if not supply.rules or not isinstance(supply.value, Step):
        return False
    return not is_renamed_only(supply.value) or _last(supply.stored_keys[0]) != _last(key)


def _ancestors(key: str) -> Iterator[str]:
    while key:
        yield (key := _parent(key))


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _last(key: str) -> str:
    return key.rpartition(".")[2]
