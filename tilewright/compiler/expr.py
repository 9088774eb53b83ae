"""Lazy element expressions. A tile is an expression of its indices, and equal expressions are one object.

Expressions have only the four register types. Narrow floats are held as float32, narrow integers as sign-extended
int32, pointers as int64, and masks as int32 that are 0 or -1.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

REGISTER_BYTES = {"i32": 4, "i64": 8, "f32": 4, "f64": 8}
COMPARISONS = frozenset({"lt", "le", "eq", "ne", "ult", "ule"})


# Printed in full, shared parts would make it exponentially long.
@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    op: str
    type: str
    args: tuple[Expr, ...]
    data: Any
    axes: frozenset[int]
    depth: int


@dataclass(frozen=True)
class Tile:
    expr: Expr
    shape: tuple[int, ...] = ()


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def node(op: str, type: str, *args: Expr, data: Any = None, axes: frozenset[int] = frozenset()) -> Expr:
    # repr keeps 0.0 apart from -0.0 and makes NaN equal to itself.
    key = (op, type, args, repr(data), axes)
    if (known := _interned.get(key)) is None:
        depth = 1 + max((arg.depth for arg in args), default=0)
        known = _interned[key] = Expr(op, type, args, data, axes.union(*(arg.axes for arg in args)), depth)
    return known


def const(value: float, type: str = "i32") -> Expr:
    if type[0] == "f":
        return node("const", type, data=float(value))
    half = 1 << (8 * REGISTER_BYTES[type] - 1)
    return node("const", type, data=(int(value) + half) % (2 * half) - half)


def variable(name: str, type: str, axes: frozenset[int] = frozenset()) -> Expr:
    """A C variable. One that changes along some axes names them, so that nothing that reads it is hoisted."""
    return node("variable", type, data=name, axes=axes)


def index(axis: int) -> Expr:
    return node("index", "i32", data=axis, axes=frozenset({axis}))


def read(buffer: str, type: str, offset: Expr) -> Expr:
    return node("read", type, offset, data=buffer)


def borrowed(storage: str, size: int, type: str, row: Expr, axis: int, ahead: str, length: Expr | None = None) -> Expr:
    """Elements read where they lie in memory, in rows that start at the address `row` and run along `axis`.

    From a `length` on they are zero, and their memory is not touched.
    """
    address = binary("add", row, binary("mul", convert(index(axis), "i64"), size))
    bound = () if length is None else (index(axis), length)
    return node("borrowed", type, address, *bound, data=(storage, size, ahead))


def streamed(address: str, ahead: str) -> str:
    """C for the address, which also prefetches what lies `ahead` bytes on, if that is given."""
    return f"streamed({address}, {ahead})" if ahead else address


TRUE = const(-1)
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "and": lambda a, b: a & b,
    "min": min,
    "max": max,
}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "and": -1}


def binary(op: str, left: Expr, right: Expr | float) -> Expr:
    if not isinstance(right, Expr):
        right = const(right, left.type)
    if left.type[0] == "i" and op in _FOLDS:
        if left.op == right.op == "const":
            return const(_FOLDS[op](left.data, right.data), left.type)
        if left.op == "const" and op != "sub":
            left, right = right, left
        if right.op == "const" and right.data == _RIGHT_IDENTITY.get(op):
            return left
        if right.op == "const" and right.data == 0 and op in ("mul", "and"):
            return right
    return node(op, "i32" if op in COMPARISONS else left.type, left, right)


def unary(op: str, operand: Expr) -> Expr:
    return node(op, operand.type, operand)


def by_lane(code: str, type: str, *operands: Expr) -> Expr:
    """C that serves one lane at a time. `code` is a format, with a field for each operand."""
    return node("by_lane", type, *operands, data=code)


def invert(mask: Expr) -> Expr:
    return binary("xor", mask, TRUE)


def select(mask: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if mask.op == "const":
        return chosen if mask.data else otherwise
    return chosen if chosen is otherwise else node("select", chosen.type, mask, chosen, otherwise)


def convert(operand: Expr, type: str) -> Expr:
    """Convert by value, reading integers as signed."""
    if operand.type == type:
        return operand
    if operand.op == "const" and operand.type[0] == type[0] == "i":
        return const(operand.data, type)
    return node("convert", type, operand)


def bitcast(operand: Expr, type: str) -> Expr:
    return operand if operand.type == type else node("bitcast", type, operand)


def rewrite(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace subexpressions, all at once, and fold what becomes constant."""
    done = dict(replacements)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            args = tuple(visit(arg) for arg in expr.args)
            done[expr] = expr if args == expr.args else _rebuild(expr, args)
        return done[expr]

    return visit(root)


def _rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if expr.op in _FOLDS:
        return binary(expr.op, *args)
    if expr.op == "convert":
        return convert(args[0], expr.type)
    if expr.op == "select":
        return select(*args)
    return node(expr.op, expr.type, *args, data=expr.data)


def substitute(root: Expr, indices: Mapping[int, Expr]) -> Expr:
    return rewrite(root, {index(axis): value for axis, value in indices.items()})


def at_start(root: Expr, axis: int) -> Expr:
    return substitute(root, {axis: const(0)})


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    seen, pending = set(), list(roots)
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            pending += expr.args
            yield expr


def reads(*roots: Expr) -> list[Expr]:
    return [expr for expr in subexpressions(*roots) if expr.op == "read"]
