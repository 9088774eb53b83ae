"""Rectangular parts of a tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> Shape:
        return tuple(map(operator.add, self.start, self.size))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: Box) -> Box | None:
        """None if the two share no element."""
        start = tuple(map(max, self.start, other.start))
        size = tuple(map(operator.sub, map(min, self.stop, other.stop), start))
        return Box(start, size) if all(length > 0 for length in size) else None

    def moved(self, old_origin: Shape, new_origin: Shape) -> Box:
        """The box that lies at `new_origin` as this one lies at `old_origin`."""
        shifts = map(operator.sub, new_origin, old_origin)
        return Box(tuple(map(operator.add, self.start, shifts)), self.size)

    def within(self, outer: Box) -> Box:
        """This box in the coordinates of `outer`."""
        return Box(tuple(map(operator.sub, self.start, outer.start)), self.size)

    def along(self, axis: int, start: int, length: int) -> Box:
        """This box with its range on one axis replaced."""
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]), (*self.size[:axis], length, *self.size[axis + 1 :])
        )

    def of(self, tensor: Tensor) -> Tensor:
        """A view of this part of `tensor`."""
        return tensor if self.size == tensor.shape else tensor[tuple(map(slice, self.start, self.stop))]


def tile_exactly(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether each element of `shape` is in exactly one box.

    A box is a signed sum of the orthants at its corners, so equal sums of corners mean equal coverage. Only axes on
    which some box is cut take part, and a cut axis has at least two boxes.
    """
    filled = [box for box in boxes if box.volume]
    if sum(box.volume for box in filled) != math.prod(shape):
        return False
    cut = [axis for axis, n in enumerate(shape) if any((box.start[axis], box.size[axis]) != (0, n) for box in filled)]
    if 2 ** len(cut) > len(filled) ** 2:
        inside = all(box.overlap(Box.whole(shape)) == box for box in filled)
        return inside and not any(a.overlap(b) for a, b in itertools.combinations(filled, 2))
    corners: dict[Shape, int] = {}
    for weight, box in [(-1, Box.whole(shape)), *((1, box) for box in filled)] if filled else []:
        ends = [((box.start[axis], 1), (box.stop[axis], -1)) for axis in cut]
        for corner in itertools.product(*ends):
            point = tuple(position for position, _ in corner)
            corners[point] = corners.get(point, 0) + weight * math.prod(sign for _, sign in corner)
    return not any(corners.values())
