"""Everything that changes a plan, besides the arguments of a call. It is one value, and part of each plan's key."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from tilewright.runtime.targets import Target, device_target

# Where torch says whether an operator may use tf32. The older getters raise once a user has set these.
PRECISION_SETTINGS: dict[str, Any] = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}  # type: ignore[attr-defined]


class Observer(NamedTuple):
    see: Callable[..., None]
    execute: bool


class Settings(NamedTuple):
    """They hold in all threads. The executor reads `target` by its position."""

    target: Target | None = None
    checked: bool = False
    vectors: str | None = None
    observer: Observer | None = None
    # Each is a tile choice, and either the fields that are pinned or a function that answers in its place.
    tile_overrides: tuple[tuple[object, Any], ...] = ()
    # Stands for one reading of the file of tuned tiles.
    tuned_tiles: Hashable = None
    is_forked: bool = False

    def target_for(self, device: torch.device) -> Target:
        return self.target or device_target(device)

    def threads(self) -> int:
        """OpenMP would wait for ever on the parent's threads, which a fork leaves behind."""
        return 1 if self.is_forked else torch.get_num_threads()


@functools.lru_cache(maxsize=256)
def _interned(settings: Settings) -> Settings:
    """Keys name settings by identity, so equal ones must be one object."""
    return settings


current = _interned(Settings(checked=os.environ.get("TILEWRIGHT_CHECKED", "").strip() not in ("", "0")))


def change(**fields: Any) -> None:
    global current
    current = _interned(current._replace(**fields))


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    previous = {name: getattr(current, name) for name in fields}
    try:
        change(**fields)
        yield
    finally:
        change(**previous)


def tf32_flags() -> int:
    """Torch's own settings that rule a GPU's dots, one bit each."""
    return sum((each.fp32_precision == "tf32") << bit for bit, each in enumerate(PRECISION_SETTINGS.values()))


def tiles_for(target: Target | None) -> AbstractContextManager[None]:
    """A context in which kernels and tiles are chosen as for `target`, wherever the tensors are, and never tuned."""
    return changed(target=target and target.anonymous())


os.register_at_fork(after_in_child=lambda: change(is_forked=True))
