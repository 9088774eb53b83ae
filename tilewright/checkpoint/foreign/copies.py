"""Makes values that a caller may keep from what a file holds, and decides what becomes of its inert objects."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.pickles import Inert, is_inert
from tilewright.checkpoint.values import Values

# Leaves room within the nesting that our own format can store.
_DEEPEST_DESCRIBED = 32


class InertObjectError(CheckpointError):
    """A value is needed as it was saved, and holds an object that only the file's code could make."""


@dataclass(frozen=True, eq=False)
class Unread(Opaque):
    """A value from a pickle. `load(verify)` gives it as it lies there, with inert objects and unread tensors."""

    load: Callable[[bool], Any]

    @classmethod
    def of(cls, load: Callable[[bool], Any]) -> Unread:
        return cls(lambda verify: fresh_copy(load(verify), verify), load)


def fresh_copy(node: Any, verify: bool = True) -> Any:
    """`node` with everything read, sharing no memory with a file or with another copy. Refuses inert objects."""
    return _Copier(verify, describes=False).copy(node)


def described_copy(node: Any, verify: bool = True) -> Any:
    """Like `fresh_copy`, but an inert object becomes a plain dict of its class's name and its data."""
    return _Copier(verify, describes=True).copy(node)


def first_inert(node: Any) -> str | None:
    """The class of an object for which `fresh_copy` would refuse `node`, as far as that shows without reading."""
    if is_inert(node):
        return None if node.name in _trusted() else node.name
    parts = node.items() if isinstance(node, dict) else node if isinstance(node, list | tuple | set | frozenset) else ()
    return next(filter(None, map(first_inert, parts)), None)


def why_inert(name: str) -> str:
    return (
        f"holds a pickled {name!r}, which is left inert because making it could run the file's code. If you trust "
        "the file, allow it with torch.serialization.safe_globals"
    )


def _trusted() -> dict[str, Any]:
    """The classes and functions that this program has told torch to trust, by name."""
    named = (
        each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}")
        for each in torch.serialization.get_safe_globals()
    )
    return {name: target for target, name in named}


class _Copier:
    def __init__(self, verify: bool, describes: bool) -> None:
        self._verify, self._describes = verify, describes
        self._made: dict[Inert, Any] = {}
        self._described: set[Inert] = set()

    def copy(self, node: Any, depth: int = 0) -> Any:
        if is_inert(node):
            return self._inert(node, depth + 1)
        if isinstance(node, Unread):
            return self.copy(node.load(self._verify), depth)
        if isinstance(node, Opaque):
            return node.read(self._verify)
        if isinstance(node, Values):
            return node.read(verify=self._verify).clone()
        if isinstance(node, dict):
            result = copy.copy(node)
            result.clear()
            for key, child in node.items():
                result[self._key(key)] = self.copy(child, depth + 1)
            return result
        if type(node) in (list, tuple):
            return type(node)(self.copy(child, depth + 1) for child in node)
        if type(node) in (set, frozenset):
            return type(node)(map(self._key, node))
        return node if isinstance(node, torch.layout | torch.qscheme) else copy.deepcopy(node)

    def _key(self, key: Any) -> Any:
        """A description cannot be hashed, so its text stands in."""
        if self._describes and first_inert(key):
            return repr(described_copy(key, self._verify))
        return self.copy(key)

    def _inert(self, node: Any, depth: int) -> Any:
        if (target := _trusted().get(node.name)) is not None:
            try:
                return self._make(node, target) if isinstance(node, Inert) else target
            except InertObjectError:
                self._made.pop(node, None)
                if not self._describes:
                    raise
        if not self._describes:
            raise InertObjectError(f"What was saved {why_inert(node.name)}")
        description = {"class": node.name}
        if isinstance(node, Inert) and node not in self._described and depth < _DEEPEST_DESCRIBED:
            self._described.add(node)
            parts = {"args": node.args, "state": node.state, "items": dict(node.items), "elements": node.elements}
            filled = {name: part for name, part in parts.items() if part is not None and not _is_empty(part)}
            description |= self.copy(filled, depth)
        return description

    def _make(self, node: Inert, target: Any) -> Any:
        """What pickle would have done."""
        if node in self._made:
            return self._made[node]
        exact = _Copier(self._verify, describes=False)
        exact._made = self._made
        try:
            args, keywords = exact.copy((node.args, node.keywords))
            made = self._made[node] = target(*args) if node.called else target.__new__(target, *args, **keywords)
            for element in exact.copy(node.elements):
                made.append(element)
            for key, value in exact.copy(node.items):
                made[key] = value
            if node.state is not None:
                _set_state(made, exact.copy(node.state))
        except CheckpointError:
            raise
        except Exception as error:  # The class is anybody's.
            raise InertObjectError(f"Cannot make the saved {node.name!r}: {type(error).__name__}: {error}") from error
        return made


def _is_empty(part: Any) -> bool:
    return isinstance(part, tuple | list | dict) and not part


def _set_state(made: Any, state: Any) -> None:
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(made).update(attributes)
    for name, value in slots.items():
        setattr(made, name, value)
