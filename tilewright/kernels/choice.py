"""Tile choices: pure functions of a problem and a target, whose answer can be pinned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from tilewright.runtime.targets import Target

Tile = TypeVar("Tile")


class TileChoice(Generic[Tile]):
    """Decorates `choose(target, *problem)`. The problem is numbers, flags and dtypes; the tile is a NamedTuple."""

    def __init__(self, choose: Callable[..., Tile]) -> None:
        self.name = choose.__name__
        self._choose = functools.lru_cache(maxsize=4096)(choose)
        self._pinned: dict[str, Any] = {}

    def __call__(self, target: Target, *problem: Hashable) -> Tile:
        tile: Any = self._choose(target, *problem)
        return tile._replace(**self._pinned) if self._pinned else tile

    @contextmanager
    def pinned(self, **fields: Any) -> Iterator[None]:
        """Override these fields of every answer."""
        previous, self._pinned = self._pinned, self._pinned | fields
        try:
            yield
        finally:
            self._pinned = previous
