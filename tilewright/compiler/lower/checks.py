"""The operations that checked mode adds. They call the library in check.c, once for each contiguous row."""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.affine import contiguous_rows, stays_in_range, step
from tilewright.compiler.expr import TRUE, binary, const, substitute
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.context import Context, handles

# Its leading bytes, at any width, make a large positive number.
_POISON = 0x5A5A_5A5A_5A5A_5A5A


@handles("check.poison")
def _poison(context: Context, op: Operation) -> None:
    element = op.result.type.element
    register = elements.register(element)
    if register[0] == "f":
        context.define(op.result, const(math.nan, register))
    else:
        context.define(op.result, TRUE if element == "i1" else const(_POISON >> 64 - elements.bits(element), register))


@handles("check.access")
def _access(context: Context, op: Operation) -> None:
    writer, shape, element = context.writer, op.operands[0].type.shape, op.operands[0].type.element[1:]
    pointer, origin, mask = [*(context.exprs[operand] for operand in op.operands), TRUE][:3]
    kind, size, axes = op.attributes["kind"], elements.size(element), pointer.axes | mask.axes | origin.axes
    failure = context.failure(op, kind, "")
    rows = contiguous_rows(pointer, mask, shape, element)
    may_wrap = rows and context.is_foreign and stays_in_range(pointer, mask, rows.axis, shape[rows.axis])
    if rows and rows.axis not in origin.axes and not may_wrap:
        axes, bounds = axes - {rows.axis}, (rows.address, rows.span.start, rows.span.stop)
    else:
        bounds = (pointer, const(0), binary("and", mask, 1))
    with writer.nest(shape, sorted(axes)):
        address, start, stop = map(writer.scalar, bounds)
        row = f"{writer.scalar(origin)}, {address} + (i64){start} * {size}, {stop} - {start}, {size}"
        writer.line(f"if ({start} < {stop} && check_row({kind.upper()}, {len(context.checks)}, {row})) {failure}")


@handles("check.barrier")
def _barrier(context: Context, op: Operation) -> None:
    context.writer.line("note_barrier();")


@handles("check.signal")
def _signal(context: Context, op: Operation) -> None:
    context.writer.line(f"note_signal({op.attributes['releases']}, {op.attributes['acquires']});")


@handles("check.overflow")
def _overflow(context: Context, op: Operation) -> None:
    writer, shape, element = context.writer, op.operands[0].type.shape, op.operands[0].type.element[1:]
    pointer, origin, exact, mask = [*(context.exprs[operand] for operand in op.operands), TRUE][:4]
    failure = context.failure(op, op.attributes["kind"], "")
    axes = sorted(pointer.axes | exact.axes | mask.axes | origin.axes)
    linear = [axis for axis in axes if step(pointer, axis) and step(pointer, axis) == step(exact, axis)][-1:]
    with writer.nest(shape, [axis for axis in axes if axis not in linear]):
        # Linear arithmetic that is in range at both ends of a row is in range between them.
        ends = [{axis: const(end)} for axis in linear for end in (0, shape[axis] - 1)]
        suspect = " || ".join(writer.scalar(substitute(binary("ne", pointer, exact), end)) for end in ends)
        with writer.block(f"if ({suspect or 1})"), writer.nest(shape, linear):
            wanted, argument, address, intended = map(writer.scalar, (mask, origin, pointer, exact))
            with writer.block(f"if ({wanted} && {address} != {intended})"):
                writer.line(f"note_overflow({argument}, {address}, {intended}, {elements.size(element)});")
                writer.line(failure)
