"""What addresses and masks do along one axis of a tile.

The analyses take index arithmetic not to wrap around inside a row, which `stays_in_range` can test.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from tilewright.compiler import elements
from tilewright.compiler.expr import TRUE, Expr, at_start, binary, const, convert, select, subexpressions


def step(expr: Expr, axis: int) -> int | None:
    """The constant by which an integer expression grows from one index to the next, if there is one."""
    known: dict[Expr, int | None] = {}

    def of(part: Expr) -> int | None:
        if part not in known:
            known[part] = derive(part) if axis in part.axes else 0
        return known[part]

    def derive(part: Expr) -> int | None:
        if part.type[0] != "i":
            return None
        if part.op == "index":
            return 1
        if part.op == "convert":
            return of(part.args[0])
        if part.op not in ("add", "sub", "mul"):
            return None
        left, right = of(part.args[0]), of(part.args[1])
        if left is None or right is None:
            return None
        if part.op == "mul":
            return left * part.args[1].data if part.args[1].op == "const" else None
        return left + right if part.op == "add" else left - right

    return of(expr)


@dataclass(frozen=True)
class Interval:
    """A mask is set at the indices in [start, stop) where `rest` is. 0 <= start <= stop <= the extent.

    `any` is the part of the mask that is the same for a whole row.
    """

    any: Expr
    start_if_any: Expr
    stop_if_any: Expr
    rest: Expr

    @property
    def stop(self) -> Expr:
        return select(self.any, self.stop_if_any, const(0))

    @property
    def start(self) -> Expr:
        return const(0) if self.start_if_any is const(0) else binary("min", self.start_if_any, self.stop)


def interval(mask: Expr, axis: int, extent: int) -> Interval:
    starts, stops, whole_row, rest = [], [], TRUE, TRUE
    for term in _conjuncts(mask):
        if axis not in term.axes:
            whole_row = binary("and", whole_row, term)
        elif (slope := _slope(term, axis)) in (1, -1):
            left, right = (at_start(side, axis) for side in term.args)
            if slope == 1:
                stops.append(_count_below(left, right, term.op == "le", extent))
            else:
                starts.append(_count_below(right, left, term.op != "le", extent))
        else:
            rest = binary("and", rest, term)
    stop = reduce(partial(binary, "min"), stops) if stops else const(extent)
    return Interval(whole_row, reduce(partial(binary, "max"), starts) if starts else const(0), stop, rest)


class Rows(NamedTuple):
    """An access whose elements are adjacent along `axis`."""

    axis: int
    span: Interval
    address: Expr


def contiguous_rows(pointer: Expr, mask: Expr, shape: tuple[int, ...], element: str) -> Rows | None:
    for axis in sorted(pointer.axes, reverse=True):
        if step(pointer, axis) == elements.size(element) and (span := interval(mask, axis, shape[axis])).rest is TRUE:
            return Rows(axis, span, at_start(pointer, axis))
    return None


def stays_in_range(pointer: Expr, mask: Expr, axis: int, extent: int) -> list[Expr]:
    """The conditions on which contiguous rows are what they seem: no integer wraps before it is widened or compared."""
    sides = [side for term in _conjuncts(mask) if axis in term.axes for side in term.args]
    widened = [part.args[0] for part in subexpressions(pointer, *sides) if (part.op, part.type) == ("convert", "i64")]
    conditions = []
    for integer in dict.fromkeys(sides + widened):
        if not (travel := (step(integer, axis) or 0) * (extent - 1)):
            continue
        first, half = at_start(integer, axis), 2 ** (elements.bits(integer.type) - 1)
        if abs(travel) >= half:
            conditions.append(const(0))
        elif first.op != "const" or not -half <= first.data + travel < half:
            bound = const((half - 1 if travel > 0 else -half) - travel, integer.type)
            conditions.append(binary("le", first, bound) if travel > 0 else binary("le", bound, first))
    return conditions


def _count_below(low: Expr, high: Expr, or_equal: bool, extent: int) -> Expr:
    """How many i in [0, extent) have low + i below high. Where high is the larger, the unsigned difference is exact."""
    gap = convert(binary("umin", binary("sub", high, low), extent - or_equal), "i32")
    return binary("and", binary("le" if or_equal else "lt", low, high), binary("add", gap, int(or_equal)))


def _conjuncts(mask: Expr) -> list[Expr]:
    parts = [mask]
    for part in parts:
        if part.op == "and":
            parts += [side for side in dict.fromkeys(part.args) if side not in parts]
    return [part for part in parts if part.op != "and"]


def _slope(term: Expr, axis: int) -> int | None:
    if term.op not in ("lt", "le"):
        return None
    left, right = (step(side, axis) for side in term.args)
    return None if left is None or right is None else left - right
