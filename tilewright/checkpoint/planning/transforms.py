"""What rules make of stored tensors. Each step can be read in part, replayed on other tensors, and undone."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box, Shape
from tilewright.checkpoint.values import Patch, Patchwork, Piece, Values

_serial_numbers = itertools.count()


class Step(Values):
    """`has_gaps` if some elements come from no source, and so keep the values that the model has."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, inputs: Sequence[Step]) -> None:
        super().__init__(shape, dtype)
        self.inputs = inputs
        self.serial = next(_serial_numbers)
        self.depth: int = 1 + max((each.depth for each in inputs), default=0)
        self.has_gaps: bool = any(each.has_gaps for each in inputs)

    def replayed(self, inputs: Sequence[Step]) -> Step:
        """The same step on optimizer state."""
        raise NotImplementedError

    def undone(self, result: Step) -> Iterator[tuple[Step, Patch]]:
        """Given new values for this step, the parts of its inputs that follow from them."""
        raise NotImplementedError


class Source(Step):
    def __init__(self, key: str, stored: Values) -> None:
        super().__init__(stored.shape, stored.dtype, ())
        self.key = key
        self.stored = stored

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self.stored.pieces(box)


class Cast(Step):
    def __init__(self, source: Step, dtype: torch.dtype) -> None:
        super().__init__(source.shape, dtype, (source,))

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self.inputs[0].pieces(box):
            yield _changed(piece, piece.box, lambda tensor: tensor.to(self.dtype))

    def replayed(self, inputs: Sequence[Step]) -> Step:
        return inputs[0]

    def undone(self, result: Step) -> Iterator[tuple[Step, Patch]]:
        yield self.inputs[0], whole_patch(Cast(result, self.inputs[0].dtype))


class Permuted(Step):
    def __init__(self, source: Step, order: Shape) -> None:
        super().__init__(_picked(source.shape, order), source.dtype, (source,))
        self._order = order
        self._inverse = tuple(order.index(axis) for axis in range(len(order)))

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self.inputs[0].pieces(_picked_box(box, self._inverse)):
            yield _changed(piece, _picked_box(piece.box, self._order), lambda tensor: tensor.permute(self._order))

    def replayed(self, inputs: Sequence[Step]) -> Step:
        return Permuted(inputs[0], self._order)

    def undone(self, result: Step) -> Iterator[tuple[Step, Patch]]:
        yield self.inputs[0], whole_patch(Permuted(result, self._inverse))


class Reshaped(Step):
    def __init__(self, source: Step, shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype, (source,))
        self.keeps_boxes = [n for n in shape if n != 1] == [n for n in source.shape if n != 1]

    def pieces(self, box: Box) -> Iterator[Piece]:
        source = self.inputs[0]
        if not self.keeps_boxes:
            yield self._regrouped(box)
            return
        for piece in source.pieces(_with_unit_axes(box, self.shape, source.shape)):
            placed = _with_unit_axes(piece.box, source.shape, self.shape)
            yield _changed(piece, placed, lambda tensor, size=placed.size: tensor.reshape(size))

    def _regrouped(self, box: Box) -> Piece:
        """In each run of axes that is regrouped, this reads the whole outermost slices that the box touches."""
        source = self.inputs[0]
        needed, covered, offsets, lengths, spans = Box.whole(source.shape), Box.whole(self.shape), [], [], []
        for old_axis, new_axis, count in _runs(source.shape, self.shape):
            old_step, new_step = count // source.shape[old_axis], count // self.shape[new_axis]
            first, stop = box.start[new_axis] * new_step, box.stop[new_axis] * new_step
            low, high = first // old_step, -(-stop // old_step)
            needed = needed.along(old_axis, low, high - low)
            covered = covered.along(new_axis, box.start[new_axis], box.size[new_axis])
            offsets.append(first - low * old_step)
            lengths.append(stop - first)
            spans.append((high - low) * old_step)

        def read() -> Tensor:
            flat_runs = source.read(needed, verify=False).reshape(spans)
            return box.within(covered).of(Box(tuple(offsets), tuple(lengths)).of(flat_runs).reshape(covered.size))

        return Piece(box, read, [check for piece in source.pieces(needed) for check in piece.checks])

    def replayed(self, inputs: Sequence[Step]) -> Step:
        return Reshaped(inputs[0], self.shape)

    def undone(self, result: Step) -> Iterator[tuple[Step, Patch]]:
        yield self.inputs[0], whole_patch(Reshaped(result, self.inputs[0].shape))


Part = tuple[Step, Box, Shape]


class Assembled(Step):
    """Each of `parts` is an input, a box of it and the place where that goes. They do not overlap."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Part]) -> None:
        super().__init__(shape, dtype, [source for source, _, _ in parts])
        self._patchwork = Patchwork(shape, dtype, [Patch(*part) for part in parts])
        self.adds_rows = sum(taken.volume for _, taken, _ in parts) < math.prod(shape)
        self.has_gaps |= self.adds_rows
        # All of one input comes first, and any rest is new.
        self.only_appends = len(parts) == 1 and all(
            taken.size == each.shape and not any(at) for each, taken, at in parts
        )

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self._patchwork.pieces(box)

    def parts_in(self, box: Box) -> list[Part]:
        """The parts of which `box` alone is assembled."""
        return [
            (cast(Step, patch.source), shared.moved(patch.at, patch.taken.start), shared.within(box).start)
            for patch, shared in self._patchwork.touching(box)
        ]

    def replayed(self, inputs: Sequence[Step]) -> Step:
        parts = [(new, old.taken, old.at) for new, old in zip(inputs, self._patchwork.patches, strict=True)]
        return Assembled(self.shape, inputs[0].dtype, parts)

    def undone(self, result: Step) -> Iterator[tuple[Step, Patch]]:
        if self.only_appends:
            yield self.inputs[0], whole_patch(result)
            return
        for source, patch in zip(self.inputs, self._patchwork.patches, strict=True):
            yield source, Patch(result, patch.placed, patch.taken.start)


@functools.cache
def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Packed dtypes have no conversion, which torch tells only when one is tried."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.empty(1, dtype=source, device="cpu").to(target)
    except RuntimeError:
        return False
    return True


def steps_of(results: Iterable[Step]) -> list[Step]:
    """Every step that leads to `results`, once, and each after its inputs."""
    found = set(results)
    pending = list(found)
    while pending:
        new = set(pending.pop().inputs) - found
        found |= new
        pending += new
    return sorted(found, key=lambda step: step.serial)


def sources_of(result: Step) -> list[Source]:
    return [result] if isinstance(result, Source) else [step for step in steps_of([result]) if isinstance(step, Source)]


def replay(result: Step, substitute: Callable[[Source], Values]) -> Step:
    """`result`, with each source replaced and without casts."""
    new: dict[Step, Step] = {}
    for step in steps_of([result]):
        if isinstance(step, Source):
            new[step] = Source(step.key, substitute(step))
        else:
            new[step] = step.replayed([new[each] for each in step.inputs])
    return new[result]


def is_renamed_only(result: Step) -> bool:
    while isinstance(result, Cast):
        result = result.inputs[0]
    return isinstance(result, Source)


def keeps_layout(result: Step) -> bool:
    """Whether this is one stored tensor, at most cast or given new rows."""
    while isinstance(result, Cast) or (isinstance(result, Assembled) and result.only_appends):
        result = result.inputs[0]
    return isinstance(result, Source)


def whole_patch(values: Values) -> Patch:
    whole = Box.whole(values.shape)
    return Patch(values, whole, whole.start)


def _changed(piece: Piece, box: Box, change: Callable[..., Tensor]) -> Piece:
    return Piece(box, lambda: change(piece.read()), piece.checks)


def _picked(values: Shape, order: Shape) -> Shape:
    return tuple(values[axis] for axis in order)


def _picked_box(box: Box, order: Shape) -> Box:
    return Box(_picked(box.start, order), _picked(box.size, order))


def _with_unit_axes(box: Box, old: Shape, new: Shape) -> Box:
    """`box` of `old` as a box of `new`, when the shapes differ only in axes of length 1."""
    ranges = ((start, size) for start, size, n in zip(box.start, box.size, old, strict=True) if n != 1)
    placed = [(0, 1) if n == 1 else next(ranges) for n in new]
    return Box(tuple(start for start, _ in placed), tuple(size for _, size in placed))


def _runs(old: Shape, new: Shape) -> Iterator[tuple[int, int, int]]:
    """The shortest runs of axes with equal element counts: the first axis of each in both shapes, and the count."""
    old_axes, new_axes = (
        {math.prod(shape[:axis]): axis for axis, n in enumerate(shape) if n != 1} for shape in (old, new)
    )
    bounds = [*sorted(old_axes.keys() & new_axes.keys()), math.prod(old)]
    for before, after in itertools.pairwise(bounds):
        yield old_axes[before], new_axes[before], after // before
