"""Tile choices: pure functions of a problem and a target, whose answer can be tuned or pinned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from tilewright.kernels.tiling import tuned
from tilewright.kernels.tiling.space import Space
from tilewright.runtime import settings
from tilewright.runtime.targets import Target

Tile = TypeVar("Tile")

_REMEMBERED_ANSWERS = 4096
TUNABLE_CHOICES: dict[str, TileChoice[Any]] = {}


class TileChoice(Generic[Tile]):
    """Decorates `choose(target, *problem)`. The problem is numbers, flags and dtypes; the tile is a NamedTuple."""

    def __init__(self, choose: Callable[..., Tile], space: Space | None = None) -> None:
        self.name = choose.__name__
        self.space = space
        self._choose = choose
        self.usual = functools.lru_cache(maxsize=_REMEMBERED_ANSWERS)(self._stored_or_default)
        if space is not None:
            tuned.declare(choose, space)
            TUNABLE_CHOICES[self.name] = self

    def __call__(self, target: Target, *problem: Hashable) -> Tile:
        answer: Callable[..., Tile] = self.usual
        pinned: dict[str, Any] = {}
        for choice, override in settings.current.tile_overrides:
            if choice is self and callable(override):
                answer = override
            elif choice is self:
                pinned.update(override)
        tile: Any = answer(target, *problem)
        return tile._replace(**pinned) if pinned else tile

    def default(self, target: Target, *problem: Hashable) -> Tile:
        # A choice may build on another, and must not inherit a tuned tile that was timed with the other's kernel.
        return self._choose(target.anonymous(), *problem)

    def _stored_or_default(self, target: Target, *problem: Hashable) -> Tile:
        tile: Any = self.default(target, *problem)
        if self.space is not None and target.hardware and (stored := tuned.tiles_of(target)):
            tile = tile._replace(**stored.get(tuned.key_of(self.name, problem), {}))
        return tile

    def pinned(self, **fields: Any) -> AbstractContextManager[None]:
        """Override these fields of every answer."""
        return self._overridden(tuple(fields.items()))

    def answering(self, answer: Callable[..., Tile]) -> AbstractContextManager[None]:
        """Ask `answer(target, *problem)` in place of `usual`. It is asked once for each plan."""
        return self._overridden(answer)

    @contextmanager
    def _overridden(self, override: Any) -> Iterator[None]:
        with settings.changed(tile_overrides=(*settings.current.tile_overrides, (self, override))):
            yield


def tunable(space: Space) -> Callable[[Callable[..., Tile]], TileChoice[Tile]]:
    """Decorates a choice that `tilewright tune` may replace with any tile of `space`."""
    return lambda choose: TileChoice(choose, space)


def reload_tuned_tiles() -> None:
    """Make the next choice read the file of tuned tiles again."""
    tuned.read_again()
    for choice in TUNABLE_CHOICES.values():
        choice.usual.cache_clear()
    settings.change(tuned_tiles=object())
