"""Tiles in memory: the thread's arena, and the loops that fill and rearrange its buffers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tilewright.compiler.affine import step
from tilewright.compiler.expr import (
    REGISTER_BYTES,
    Expr,
    Tile,
    binary,
    const,
    index,
    read,
    reads,
    rewrite,
    subexpressions,
    substitute,
)
from tilewright.compiler.loops import Nest, write_nests
from tilewright.compiler.writer import MOST_VECTORS, Writer

CACHE_LINE = 64
# A vector that starts inside a buffer may reach past its end. The gap also keeps buffers off each other's cache sets.
_GAP = 3 * CACHE_LINE


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


def ending_with(axes: Sequence[int], last: int | None) -> list[int]:
    return sorted(axes, key=lambda axis: axis == last)


def flat_offset(shape: Sequence[int], order: Sequence[int]) -> Expr:
    offset, stride = const(0), 1
    for axis in reversed(order):
        offset = binary("add", offset, binary("mul", index(axis), stride))
        stride *= shape[axis]
    return offset


def unit_axis(place: Expr) -> int | None:
    """The axis along which a read of a buffer, or of borrowed memory, is contiguous."""
    unit = place.data[1] if place.op == "borrowed" else 1
    return next((axis for axis in sorted(place.axes) if step(place.args[0], axis) == unit), None)


def _borrowed_reads(*exprs: Expr) -> list[Expr]:
    return [part for part in subexpressions(*exprs) if part.op == "borrowed"]


def _is_plain_read(expr: Expr) -> bool:
    """Whether it reads a buffer at fixed strides, which a gather does not."""
    return expr.op == "read" and all(step(expr.args[0], axis) is not None for axis in expr.axes)


def preferred_order(axes: Sequence[int], *exprs: Expr) -> list[int]:
    """A loop order whose last axis is contiguous in most of the buffers that `exprs` read."""
    votes: Counter[int | None] = Counter()
    for place in reads(*exprs) + _borrowed_reads(*exprs):
        if len(place.axes) > 1:
            votes[unit_axis(place)] += 1
    return ending_with(sorted(axes), max(axes, key=lambda axis: (votes[axis], axis), default=None))


class Buffers:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.arena_bytes = 0
        self._used = 0

    def reserve(self, c_type: str, count: int, item_bytes: int) -> str:
        name = self.writer.fresh("b")
        self.writer.line(f"{c_type} *const {name} = ({c_type} *)(arena + {self._used});")
        self._used += -(-count * item_bytes // CACHE_LINE) * CACHE_LINE + _GAP
        self.arena_bytes = max(self.arena_bytes, self._used)
        return name

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Give back what is reserved inside."""
        used = self._used
        yield
        self._used = used

    def allocate(self, register: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Expr:
        """A new buffer over the axes in `order` (by default its `layout`), as the expression that reads it."""
        order = self.layout(shape) if order is None else order
        count = math.prod(shape[axis] for axis in order)
        if len(order) == 1 and self.fits_registers(count):
            name = self.writer.declare_vectors(register, count)
        else:
            name = self.reserve(register, count, REGISTER_BYTES[register])
        return read(name, register, flat_offset(shape, order))

    def fits_registers(self, count: int) -> bool:
        """Whether a row of so many elements is a few whole vectors, which the C compiler can keep out of memory."""
        return self.writer.lanes <= count <= MOST_VECTORS * self.writer.lanes

    def layout(self, shape: Sequence[int]) -> list[int]:
        """A new buffer's axes in order: row-major, but the last is one that fills a vector, if any does."""
        return self.loop_order(shape, long_axes(shape))

    def loop_order(self, shape: Sequence[int], axes: Collection[int], *exprs: Expr) -> list[int]:
        """The `preferred_order`, but short rows go across the lanes if another axis fills them."""
        filling = [axis for axis in axes if shape[axis] >= self.writer.lanes]
        return ending_with(sorted(axes), preferred_order(filling or list(axes), *exprs)[-1] if axes else None)

    def fill(self, place: Expr, tile: Tile) -> None:
        self.fill_in_turn([(place, tile)])

    def fill_in_turn(self, assignments: Sequence[tuple[Expr, Tile]]) -> None:
        """No tile reads a buffer that is filled before its own."""
        with self.temporary():
            nests = []
            for place, tile in assignments:
                inner = unit_axis(place)
                order = tuple(ending_with(sorted(place.axes), inner))
                nests.append(Nest(tile.shape, order, (place,), (self.contiguous_along(tile, inner),)))
            write_nests(self.writer, nests)

    def copy(self, tile: Tile, order: Sequence[int] | None = None) -> Expr:
        """The tile in a new buffer."""
        place = self.allocate(tile.expr.type, tile.shape, order)
        self.fill(place, tile)
        return place

    def materialize(self, tile: Tile, order: Sequence[int] | None = None) -> Expr:
        """The tile as a plain read of a buffer, laid out in `order` if one is given."""
        if _is_plain_read(tile.expr) and (order is None or tile.expr.args[0] is flat_offset(tile.shape, order)):
            return tile.expr
        if order is None:
            order = self.loop_order(tile.shape, tile.expr.axes, tile.expr)
        place = self.allocate(tile.expr.type, tile.shape, order)
        self.fill(place, tile)
        return place

    def in_rows_along(self, tile: Tile, axis: int) -> Expr:
        """The tile as a plain read of a buffer that is contiguous along `axis`, however short that is."""
        place = self.materialize(tile)
        if (along := unit_axis(place)) == axis:
            return place
        if along is None:
            return self.copy(Tile(place, tile.shape), ending_with(sorted(place.axes), axis))
        return self._transposed(place, tile.shape, along, axis)

    def contiguous_along(self, tile: Tile, axis: int | None) -> Expr:
        """The same values, with each buffer that lies across `axis` replaced by a transposed copy."""
        if axis is None or tile.shape[axis] < self.writer.lanes:
            return tile.expr
        across = [
            part for part in _borrowed_reads(tile.expr) if axis in part.axes and unit_axis(part) not in (axis, None)
        ]
        expr = rewrite(
            tile.expr,
            {
                part: self.materialize(Tile(part, tile.shape), ending_with(sorted(part.axes), unit_axis(part)))
                for part in across
            },
        )
        copies = {}
        for place in reads(expr):
            along = unit_axis(place)
            if axis in place.axes and along is not None and along != axis and _is_plain_read(place):
                copies[place] = self._transposed(place, tile.shape, along, axis)
        return rewrite(expr, copies)

    def _transposed(self, source: Expr, shape: Sequence[int], along: int, axis: int) -> Expr:
        outer = sorted(source.axes - {along, axis})
        copy = self.allocate(source.type, shape, [*outer, along, axis])
        with self.writer.nest(shape, outer):
            to, origin = (
                f"&{place.data}[{self.writer.scalar(substitute(place.args[0], {along: const(0), axis: const(0)}))}]"
                for place in (copy, source)
            )
            self.writer.line(
                f"transpose{source.type[1:]}"
                f"({to}, {shape[axis]}, {origin}, {step(source.args[0], axis)}, {shape[axis]}, {shape[along]});"
            )
        return copy
