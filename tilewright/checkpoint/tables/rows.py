"""Rows that are found by key, and stored as layers: each incremental save may add one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box, Shape
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.values import Held, Piece, Values, as_bytes
from tilewright.tables.moves import slabs_of

Owns = Callable[[Tensor], Tensor]
# Gives memory on the CPU.
Allocate = Callable[[Shape, torch.dtype], Tensor]

_REMOVED = -1


class RowType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layer(NamedTuple):
    """`keys` get `rows`, and the keys in `removed` lose those that earlier layers gave them."""

    keys: Values
    rows: Values
    removed: Values


class Rows(Values):
    """A row for each of the ascending `keys`. That of key `n` lies in `sources[origins[n]]`, at `positions[n]`."""

    def __init__(
        self, row: RowType, keys: Tensor, origins: Tensor, positions: Tensor, sources: Mapping[int, Tensor]
    ) -> None:
        super().__init__((len(keys), *row.shape), row.dtype)
        self.row, self.keys, self.origins = row, keys, origins
        self._positions, self._sources = positions, sources

    @classmethod
    def of(cls, keys: Tensor, source: Tensor, positions: Tensor | None = None) -> Rows:
        """`source` may be on any device, and is not copied."""
        positions = _numbers(len(keys)) if positions is None else positions
        row = RowType(tuple(source.shape[1:]), source.dtype)
        return cls(row, keys.cpu(), _repeated(0, len(keys)), positions.cpu(), {0: source})

    def where(self, index: Tensor) -> Rows:
        """`index` is a mask, or ascending numbers."""
        numbers = index.nonzero().view(-1) if index.dtype == torch.bool else index
        if len(numbers) == len(self.keys):
            return self
        keys, origins, positions = (each[numbers] for each in (self.keys, self.origins, self._positions))
        return Rows(self.row, keys, origins, positions, self._sources)

    def copied(self, allocate: Allocate) -> Rows:
        copy = allocate(self.shape, self.dtype)
        for slab in self.slabs():
            copy[slab] = self.take(slab)
        return Rows.of(self.keys, copy)

    def layer(self, removed: Tensor | None = None) -> Layer:
        return Layer(Held(self.keys), self, Held(self.keys[:0] if removed is None else removed))

    def slabs(self) -> Iterator[slice]:
        return slabs_of(len(self.keys), self.row.nbytes)

    def take(self, index: slice | Tensor) -> Tensor:
        """A copy on the CPU."""
        origins, positions = self.origins[index], self._positions[index]
        if len(self._sources) == 1:
            return _picked(next(iter(self._sources.values())), positions)
        taken = torch.empty((len(positions), *self.row.shape), dtype=self.dtype, device="cpu")
        for origin in distinct(origins):
            places = (origins == origin).nonzero().view(-1)
            taken.index_copy_(0, places, _picked(self._sources[origin], positions.index_select(0, places)))
        return taken

    def peek(self, index: slice) -> Tensor:
        """As `take`, but rows that lie in a run are not copied."""
        positions = self._positions[index]
        if len(self._sources) != 1 or not len(positions) or not (positions.diff() == 1).all():
            return self.take(index)
        return next(iter(self._sources.values()))[positions[0] : positions[-1] + 1].cpu()

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: box.along(0, 0, box.size[0]).of(self.take(slice(box.start[0], box.stop[0]))))

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each of `keys` is here, and the numbers of those that are."""
        if torch.equal(self.keys, keys):
            return torch.ones_like(keys, dtype=torch.bool), _numbers(len(keys))
        return search(self.keys, keys)


def search(ascending: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each of `keys` is among the `ascending` ones, and the positions of those that are."""
    if not len(ascending):
        return torch.zeros_like(keys, dtype=torch.bool), keys[:0]
    places = torch.searchsorted(ascending, keys).clamp_(max=len(ascending) - 1)
    is_here = ascending[places] == keys
    return is_here, places[is_here]


def resolve(row: RowType, parts: Sequence[Sequence[Layer]], owns: Owns | None = None) -> Rows:
    """The rows that the layers of all `parts` add up to, verified. `origins` counts the layers through all parts.

    Every layer's keys are read. Its rows are mapped, and only if one of them is wanted.
    """
    layers = [layer for part in parts for layer in part]
    if owns is None and len(layers) == 1 and isinstance(layers[0].rows, Rows):
        return layers[0].rows
    if owns is None and len(layers) == 1 and not layers[0].removed.nbytes and layers[0].keys.nbytes:
        keys = layers[0].keys.read()
        if (keys[1:] > keys[:-1]).all():
            return Rows.of(keys, layers[0].rows.read())
    found, first = [[_numbers(0)] * 3], 0
    for part in filter(None, parts):
        latest = _latest(part, first)
        wanted = slice(None) if owns is None else owns(latest[0])
        found.append([each[wanted] for each in latest])
        first += len(part)
    keys, origins, positions = _by_key(*map(torch.cat, zip(*found, strict=True)))
    _refuse_repeats(keys, keys[1:] == keys[:-1])
    sources = {origin: layers[origin].rows.read() for origin in distinct(origins)}
    return Rows(row, keys, origins, positions, sources)


def equal_rows(first: Rows, second: Rows) -> Tensor:
    """For two of one shape and dtype, whether each pair of rows has the same bits."""
    words = (torch.int64, torch.int32, torch.uint8)
    word = next(each for each in words if first.row.nbytes % each.itemsize == 0)
    equal = torch.empty(len(first.keys), dtype=torch.bool, device="cpu")
    for slab in first.slabs():
        # Numpy compares and reduces these several times faster than torch.
        one, other = (as_bytes(rows.take(slab)).view(word).numpy() for rows in (first, second))
        equal.numpy()[slab] = (one == other).reshape(-1, first.row.nbytes // word.itemsize).all(1)
    return equal


def distinct(origins: Tensor) -> list[int]:
    return origins.bincount().nonzero().view(-1).tolist()


def _latest(layers: Sequence[Layer], first: int) -> list[Tensor]:
    """The keys that are left, each with its last layer and its position there."""
    events = [
        (values.read(), _repeated(origin, values.shape[0]), _numbers(values.shape[0]))
        for number, layer in enumerate(layers, first)
        for values, origin in ((layer.removed, _REMOVED), (layer.keys, number))
    ]
    keys, origins, positions = _by_key(*map(torch.cat, zip(*events, strict=True)))
    is_followed = keys[1:] == keys[:-1]
    _refuse_repeats(keys, is_followed & (origins[1:] == origins[:-1]) & (origins[1:] != _REMOVED))
    is_left = origins != _REMOVED
    is_left[:-1] &= ~is_followed
    left = is_left.nonzero().view(-1)
    return [each if len(left) == len(keys) else each.index_select(0, left) for each in (keys, origins, positions)]


def _by_key(*columns: Tensor) -> Sequence[Tensor]:
    """Sorted by the first, with equals left in their order."""
    if (columns[0][1:] >= columns[0][:-1]).all():
        return columns
    # Numpy merges the ascending runs that it finds, where torch sorts from scratch.
    order = torch.from_numpy(columns[0].numpy().argsort(kind="stable"))
    return [column.index_select(0, order) for column in columns]


def _refuse_repeats(keys: Tensor, is_repeat: Tensor) -> None:
    if is_repeat.any():
        raise CheckpointError(f"the key {int(keys[1:][is_repeat][0])} is there twice")


def _picked(source: Tensor, positions: Tensor) -> Tensor:
    return source.index_select(0, positions.to(source.device)).cpu()


def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _repeated(number: int, count: int) -> Tensor:
    return torch.tensor(number, device="cpu").expand(count)
