"""Tensors that are described but not yet read. Any box of one can be had without touching the rest."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box, Shape, tile_exactly
from tilewright.common.tensors import flat_bytes

_MOST_SCANNED = 8

SLAB_BYTES = 8 << 20


class Piece(NamedTuple):
    """The values of `box`. `read` may return a view of a mapped file, which must never be written to.

    Each of `checks` raises CheckpointError if bytes that `read` needs are missing or damaged. They may run in any
    thread, and repeating one is cheap. Without them `read` compares no checksum, but still refuses a file that is
    absent or of the wrong size.
    """

    box: Box
    read: Callable[[], Tensor]
    checks: Sequence[Callable[[], None]] = ()

    def verify(self) -> None:
        for check in self.checks:
            check()


class Values:
    """Compared and hashed by identity."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self, box: Box) -> Iterator[Piece]:
        """The parts of a non-empty `box` that have values. Where two overlap, the later one holds. Opens no file."""
        raise NotImplementedError

    def read(self, box: Box | None = None, *, verify: bool = True) -> Tensor:
        """The values of `box`, with zeros in any gap. Not to be written to."""
        box = box or Box.whole(self.shape)
        pieces = list(self.pieces(box)) if box.volume else []
        for piece in pieces if verify else ():
            piece.verify()
        if len(pieces) == 1 and pieces[0].box == box:
            return pieces[0].read()
        # Zeroed as bytes, since torch cannot fill a packed dtype such as float4.
        result = torch.empty(box.size, dtype=self.dtype, device="cpu")
        as_bytes(result).zero_()
        for piece in pieces:
            piece.box.within(box).of(result).copy_(piece.read())
        return result


class Held(Values):
    """A tensor in memory, on any device."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor = tensor.detach()

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: box.of(self.tensor))


class Patch(NamedTuple):
    """The box `taken` of `source`, placed with its first element at `at`."""

    source: Values
    taken: Box
    at: Shape

    @property
    def placed(self) -> Box:
        return Box(self.at, self.taken.size)


class Patchwork(Values):
    """Parts of other tensors side by side: shards, a merge, one part of a split. It may have gaps."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, patches: Sequence[Patch]) -> None:
        super().__init__(shape, dtype)
        self.patches = patches

    @classmethod
    def of_shards(cls, shape: Shape, dtype: torch.dtype, shards: Iterable[tuple[Shape, Values]]) -> Patchwork | None:
        """Each shard is a position and the values that start there. None if they overlap or leave a gap."""
        patches = [Patch(values, Box.whole(values.shape), at) for at, values in shards]
        return cls(shape, dtype, patches) if tile_exactly((patch.placed for patch in patches), shape) else None

    def pieces(self, box: Box) -> Iterator[Piece]:
        for patch, wanted in self.touching(box):
            for piece in patch.source.pieces(wanted.moved(patch.at, patch.taken.start)):
                yield Piece(piece.box.moved(patch.taken.start, patch.at), piece.read, piece.checks)

    def touching(self, box: Box) -> Iterator[tuple[Patch, Box]]:
        """The patches that overlap `box`, in their order, each with the overlap."""
        patches = self.patches
        if len(patches) > _MOST_SCANNED and self.shape:
            axis, order, starts, reaches = self._index
            near = order[bisect.bisect_right(reaches, box.start[axis]) : bisect.bisect_left(starts, box.stop[axis])]
            patches = [patches[number] for number in sorted(near)]
        for patch in patches:
            if shared := box.overlap(patch.placed):
                yield patch, shared

    @functools.cached_property
    def _index(self) -> tuple[int, list[int], list[int], list[int]]:
        """The axis that is cut most often, and along it: the patches' order, starts and farthest ends so far."""
        boxes = [patch.placed for patch in self.patches]
        axis = max(range(len(self.shape)), key=lambda axis: len({box.start[axis] for box in boxes}))
        order = sorted(range(len(boxes)), key=lambda number: boxes[number].start[axis])
        reaches = itertools.accumulate((boxes[number].stop[axis] for number in order), max)
        return axis, order, [boxes[number].start[axis] for number in order], list(reaches)


def slabs(values: Values) -> Iterator[Box]:
    """Boxes of about `SLAB_BYTES` that cover the tensor in row-major order."""
    whole, nbytes = Box.whole(values.shape), values.nbytes
    if nbytes > SLAB_BYTES:
        axis = next(axis for axis, length in enumerate(values.shape) if length > 1)
        rows = values.shape[axis]
        step = max(SLAB_BYTES // (nbytes // rows), 1)
        yield from (whole.along(axis, start, min(step, rows - start)) for start in range(0, rows, step))
    elif nbytes:
        yield whole


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this holds for NaN and knows every dtype."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(as_bytes(first), as_bytes(second))


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order, as a flat uint8 tensor on the CPU. A view where that is possible."""
    return flat_bytes(tensor.detach().resolve_conj().resolve_neg().cpu())


def own_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
