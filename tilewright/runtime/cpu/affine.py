"""What addresses and masks do along one axis of a tile.

Both analyses take index arithmetic not to wrap around inside a row. Checked mode reports an address that does.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.runtime.cpu.expr import TRUE, Expr, at_start, binary, const, convert, select, unary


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
    """A mask is set at the indices in [start, stop) where `rest` is. 0 <= start <= stop <= the extent."""

    start: Expr
    stop: Expr
    rest: Expr


def interval(mask: Expr, axis: int, extent: int) -> Interval:
    start, stop = const(0, "i64"), const(extent, "i64")
    whole_row, rest = TRUE, TRUE
    for term in _conjuncts(mask):
        if axis not in term.axes:
            whole_row = binary("and", whole_row, term)
        elif (slope := _slope(term, axis)) in (1, -1):
            left, right = (at_start(side, axis) for side in term.args)
            # The term reads: slope * i < room.
            room = binary("add", _distance(left, right, extent), int(term.op == "le"))
            if slope == 1:
                stop = binary("min", stop, binary("max", room, 0))
            else:
                start = binary("max", start, binary("sub", const(1, "i64"), room))
        else:
            rest = binary("and", rest, term)
    end = select(whole_row, convert(stop, "i32"), const(0))
    if start is const(0, "i64"):
        return Interval(const(0), end, rest)
    return Interval(binary("min", convert(binary("min", start, stop), "i32"), end), end, rest)


def _distance(left: Expr, right: Expr, extent: int) -> Expr:
    """right - left in 64 bits. Where that could overflow, it is clamped to within `extent` of zero."""
    if left.type == "i32":
        return binary("sub", convert(right, "i64"), convert(left, "i64"))
    ahead, behind = (binary("umin", binary("sub", *pair), extent) for pair in ((right, left), (left, right)))
    return select(binary("le", left, right), ahead, unary("neg", behind))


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
