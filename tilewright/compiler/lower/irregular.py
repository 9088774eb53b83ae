"""Accesses whose rows cannot be shown to be contiguous, in a foreign kernel.

A row that is likely to be so is tested at run time, and takes a detour through a buffer if it is not. Any other access
is made a vector at a time, by the functions of gather.h.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from tilewright.compiler import elements
from tilewright.compiler.affine import Rows, contiguous_rows, stays_in_range, step
from tilewright.compiler.buffers import ending_with, flat_offset, long_axes
from tilewright.compiler.expr import (
    TRUE,
    Expr,
    Tile,
    at_start,
    binary,
    const,
    convert,
    index,
    invert,
    reads,
    rewrite,
    select,
    variable,
)
from tilewright.compiler.lower.context import Context


class Access(NamedTuple):
    pointer: Expr
    mask: Expr
    shape: tuple[int, ...]
    element: str

    def rows(self) -> Rows | None:
        return contiguous_rows(*self)


class Guess(NamedTuple):
    """`rows` describe the access if all the `conditions` hold throughout. Only one that `is_bold` often fails."""

    rows: Rows
    conditions: list[Expr]
    is_bold: bool


class Detour(NamedTuple):
    """An access of contiguous rows: those that were asked for, or if it `is_taken`, those at `buffer`."""

    access: Access
    is_taken: Expr
    buffer: Expr


def guess_rows(access: Access, lanes: int) -> Guess | None:
    pointer, mask, shape, _ = access
    if rows := access.rows():
        return Guess(rows, stays_in_range(pointer, mask, rows.axis, shape[rows.axis]), False)
    # Indices such as `offs % N` are in a buffer, and mostly count up. One test of them serves all the rows.
    for axis in sorted(pointer.axes, reverse=True) if len(pointer.axes) > 1 else ():
        counting = {
            place: binary("add", at_start(place, axis), convert(index(axis), place.type))
            for place in reads(pointer)
            if place.axes == {axis} and place.type[0] == "i"
        }
        guessed = access._replace(pointer=rewrite(pointer, counting), mask=rewrite(mask, counting))
        if shape[axis] >= lanes and (rows := guessed.rows()) and rows.axis == axis:
            same = [binary("eq", place, guess) for place, guess in counting.items()]
            return Guess(rows, same + stays_in_range(guessed.pointer, guessed.mask, axis, shape[axis]), True)
    return None


def fails(context: Context, conditions: list[Expr], shape: tuple[int, ...]) -> Expr:
    """A scalar mask: whether any of the conditions is false anywhere in the tile."""
    writer, failed = context.writer, context.declare("i32")
    for condition in conditions:
        with writer.nest(shape, sorted(condition.axes), vector=True):
            found = writer.value(invert(condition))
            writer.line(f"{failed.data} |= {found if writer.vector_axis() is None else f'lane_bits({found})'};")
    return context.declare("i32", f"-({failed.data} != 0)")


def detour_for(context: Context, access: Access, guess: Guess, axes: Collection[int]) -> Detour:
    """The buffer spans `axes`."""
    (_, _, shape, element), (axis, span, address) = access, guess.rows
    is_taken, size = fails(context, guess.conditions, shape), elements.size(element)
    order, count = ending_with(sorted(axes), axis), math.prod(shape[each] for each in axes)
    start = variable(f"(i64){context.buffers.reserve('char', count, size)}", "i64")
    buffer = binary("add", start, binary("mul", convert(flat_offset(shape, order), "i64"), size))
    first = select(is_taken, at_start(buffer, axis), address)
    mask = select(is_taken, TRUE, span.any)
    if span.start_if_any is not const(0):
        mask = binary("and", mask, binary("le", select(is_taken, const(0), span.start_if_any), index(axis)))
    if span.stop_if_any is not const(shape[axis]):
        mask = binary("and", mask, binary("lt", index(axis), select(is_taken, const(shape[axis]), span.stop_if_any)))
    pointer = binary("add", first, binary("mul", convert(index(axis), "i64"), size))
    return Detour(access._replace(pointer=pointer, mask=mask), is_taken, buffer)


def fill_detour(context: Context, access: Access, other: Expr, guess: Guess, detour: Detour) -> None:
    writer, order = context.writer, ending_with(sorted(detour.buffer.axes), guess.rows.axis)
    with writer.block(f"if (UNLIKELY({detour.is_taken.data}))"), writer.nest(access.shape, order, vector=guess.is_bold):
        store = ("store_" if writer.vector_axis() is None else "vstore_") + elements.storage(access.element)
        writer.line(f"{store}({writer.scalar(detour.buffer)}, {writer.value(gathered(context, access, other))});")


def empty_detour(context: Context, access: Access, guess: Guess, detour: Detour) -> None:
    writer, order = context.writer, ending_with(sorted(detour.buffer.axes), guess.rows.axis)
    with writer.block(f"if (UNLIKELY({detour.is_taken.data}))"), writer.nest(access.shape, order, vector=guess.is_bold):
        load = ("load_" if writer.vector_axis() is None else "vload_") + elements.storage(access.element)
        scatter(context, access, f"{load}({writer.scalar(detour.buffer)})")


def likeliest_axis(context: Context, access: Access) -> int | None:
    """The one along which vectors should lie, if any fills them."""
    pointer, mask, shape, element = access
    filling = [axis for axis in long_axes(shape) if shape[axis] >= context.writer.lanes]

    def promise(axis: int) -> tuple[bool, bool, int]:
        return step(pointer, axis) == elements.size(element), axis in pointer.axes, axis

    return max((axis for axis in filling if axis in pointer.axes | mask.axes), key=promise, default=None)


def gathered(context: Context, access: Access, other: Expr) -> Expr:
    """The element or the vector at which the writer stands."""
    writer, name, axes = context.writer, elements.storage(access.element), access.pointer.axes | access.mask.axes
    if (axis := writer.vector_axis()) is None:
        wanted, address, fill = map(writer.scalar, (access.mask, access.pointer, other))
        return variable(f"({wanted} ? load_{name}({address}) : {fill})", other.type, axes | other.axes)
    loaded = variable(f"from_raw_{name}({_call(context, 'gather', access, axis)}))", other.type, axes | {axis})
    return select(access.mask, loaded, other)


def scatter(context: Context, access: Access, value: str) -> None:
    """Store the element or the vector at which the writer stands."""
    writer, name = context.writer, elements.storage(access.element)
    if (axis := writer.vector_axis()) is None:
        writer.line(f"if ({writer.scalar(access.mask)}) store_{name}({writer.scalar(access.pointer)}, {value});")
    else:
        writer.line(f"{_call(context, 'scatter', access, axis)}, to_raw_{name}({value}));")


def _call(context: Context, function: str, access: Access, axis: int) -> str:
    """Its parenthesis is left open."""
    writer, size = context.writer, elements.size(access.element)
    base, offsets = _split(access.pointer, axis, size)
    arguments = writer.scalar(base), writer.value(offsets), writer.value(access.mask)
    return f"{function}_u{8 * size}_{offsets.type}({', '.join(arguments)}"


def _split(pointer: Expr, axis: int, size: int) -> tuple[Expr, Expr]:
    """What all lanes share, and the rest: elements in 32 bits if the kernel counts them so, or else bytes in 64."""
    base, terms = const(0, "i64"), [pointer]
    varying: list[Expr] = []
    for term in terms:
        if axis not in term.axes:
            base = binary("add", base, term)
        elif term.op == "add":
            terms += term.args
        else:
            varying.append(term)
    if len(varying) == 1:
        (count,) = varying
        if count.op == "mul" and count.args[1] is const(size, "i64"):
            count = count.args[0]
        elif size > 1:
            return base, count
        if count.op == "convert" and count.args[0].type == "i32":
            return base, count.args[0]
    rest = const(0, "i64")
    for term in varying:
        rest = binary("add", rest, term)
    return base, rest


def laid_along(context: Context, access: Access, axis: int | None) -> Access:
    pointer, mask = (context.buffers.contiguous_along(Tile(each, access.shape), axis) for each in access[:2])
    return access._replace(pointer=pointer, mask=mask)
