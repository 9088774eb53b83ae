"""Nested dicts and lists as they were saved. A leaf is a tensor, a plain object, or either of them still unread."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright.checkpoint.contents import Entry, Opaque
from tilewright.checkpoint.errors import CheckpointError, listed
from tilewright.checkpoint.foreign.copies import Unread
from tilewright.checkpoint.foreign.torch_tensors import SpecialTensor
from tilewright.checkpoint.values import Values

Place = tuple[Any, ...]


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def is_tensor(node: Any) -> bool:
    return isinstance(node, Values | SpecialTensor)


def holds_tensors(node: Any) -> bool:
    return is_tensor(node) or any(holds_tensors(child) for _, child in children(node))


def at(node: Any, place: Place) -> Any:
    for key in place:
        node = node[key]
    return node


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def top_level_keys(root: Any) -> str:
    return f"Its top-level keys: {listed(key for key, _ in children(root))}"


def select(root: Any, key: str, hint: str, path: Path) -> Place:
    """The place of the dotted `key`. The file's own keys may contain dots too."""
    if not isinstance(key, str):
        raise CheckpointError(f"{hint}= must be a string, not {type(key).__name__}")
    place = _find(root, key) if key else ()
    if place is None:
        raise CheckpointError(f"{hint}={key!r} is not in {path}. {top_level_keys(root)}")
    return place


def _find(node: Any, wanted: str) -> Place | None:
    for key, _ in children(node):
        if str(key) == wanted:
            return (key,)
    for key, child in children(node):
        if wanted.startswith(f"{key}.") and (rest := _find(child, wanted.removeprefix(f"{key}."))):
            return (key, *rest)
    return None


def as_entry(node: Any) -> Entry:
    return node if isinstance(node, Values | Opaque) else as_opaque(node)


def as_opaque(node: Any) -> Opaque:
    return Unread.of(lambda verify: node)
