"""Loads and stores. A contiguous row under a mask that is an interval becomes vector accesses; the rest is scalar."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.runtime.cpu import elements
from tilewright.runtime.cpu.affine import Interval, interval, step
from tilewright.runtime.cpu.buffers import ending_with, long_axes
from tilewright.runtime.cpu.expr import TRUE, Expr, Tile, at_start, const, node, select, variable
from tilewright.runtime.cpu.ir import Operation, Value
from tilewright.runtime.cpu.lower.context import Context, handles
from tilewright.runtime.cpu.lower.policy import is_costly

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.call")
DOT_READS_IN_PLACE = ("f16", "bf16", "f32", "f64")


@dataclass(frozen=True)
class Rows:
    """An access whose elements are adjacent along `axis`."""

    axis: int
    span: Interval
    address: Expr


def contiguous_rows(pointer: Expr, mask: Expr, shape: tuple[int, ...], element: str) -> Rows | None:
    for axis in sorted(pointer.axes, reverse=True):
        if step(pointer, axis) == elements.size(element) and (span := interval(mask, axis, shape[axis])).rest is TRUE:
            return Rows(axis, span, at_start(pointer, axis))
    return None


@handles("tt.load")
def _load(context: Context, op: Operation) -> None:
    shape, element = op.result.type.shape, op.result.type.element
    register = elements.register(element)
    given = [context.exprs[operand] for operand in op.operands]
    pointer, mask, other = given + [TRUE, const(0, register)][len(given) - 1 :]
    if op.attributes.get("isVolatile") == "true":
        context.writer.line('__asm__ volatile("" ::: "memory");')
    rows = contiguous_rows(pointer, mask, shape, element)
    fills_with_zero = other.op == "const" and other.data == 0
    if rows and rows.axis >= len(shape) - 2 and fills_with_zero and element in DOT_READS_IN_PLACE:
        if _only_dots_read(op.result, op):
            context.exprs[op.result] = node("global", register, pointer, mask, data=element)
            return
    axes = sorted(pointer.axes | mask.axes | other.axes)
    if rows and (shape[rows.axis] >= context.writer.lanes or rows.axis not in other.axes):
        place = context.buffers.allocate(register, shape, ending_with(axes, rows.axis))
        _load_rows(context, Tile(place, shape), rows, other, element)
    else:
        place = context.buffers.allocate(register, shape, axes)
        _load_elements(context, Tile(place, shape), pointer, mask, other, element)
    context.define(op.result, place)


def _only_dots_read(value: Value, load: Operation) -> bool:
    """Whether reading can wait for the dots that use the value, with nothing stored in between."""
    assert load.block is not None
    operations = load.block.operations
    for user in value.users:
        if user.block is not load.block:
            return False
        if user.name == "tt.dot":
            between = operations[operations.index(load) : operations.index(user)]
            if user.operands[2] is value or any(inner.name in _WRITES for op in between for inner in op.walk()):
                return False
        elif not (_keeps_rows(user) and _only_dots_read(user.result, load)):
            return False
    return True


def _keeps_rows(op: Operation) -> bool:
    if op.name == "tt.trans":
        return len(op.result.type.shape) == 2
    return op.name == "arith.extf" and op.result.type.element == "f32"


def _load_rows(context: Context, to: Tile, rows: Rows, other: Expr, element: str) -> None:
    """A row shorter than a vector spills into the next, which is written later."""
    writer, extent, lanes = context.writer, to.shape[rows.axis], context.writer.lanes
    name, size, along = elements.storage(element), elements.size(element), frozenset({rows.axis})
    with writer.nest(to.shape, sorted(to.expr.axes - along)):
        address, start, stop = map(writer.scalar, (rows.address, rows.span.start, rows.span.stop))
        whole = f"{start} == 0 && {stop} == {extent}" if extent >= lanes else "0"
        with writer.block(f"if ({whole})"), writer.loop(rows.axis, extent, vector=True) as i:
            writer.write(to.expr, variable(f"vload_{name}({address} + {i} * {size})", to.expr.type, along))
        with writer.block("else"), writer.loop(rows.axis, extent, vector=True) as i:
            bounds = f"{start} - {i}, {stop} - {i}"
            loaded = variable(f"vload_some_{name}({address} + {i} * {size}, {bounds})", to.expr.type, along)
            if other is not const(0, other.type):
                loaded = select(variable(f"lanes_between({bounds})", "i32", along), loaded, other)
            writer.write(to.expr, loaded)


def _load_elements(context: Context, to: Tile, pointer: Expr, mask: Expr, other: Expr, element: str) -> None:
    writer = context.writer
    with writer.nest(to.shape, sorted(to.expr.axes)):
        wanted, address, fill = map(writer.scalar, (mask, pointer, other))
        loaded = f"{wanted} ? load_{elements.storage(element)}({address}) : {fill}"
        writer.write(to.expr, variable(loaded, to.expr.type, to.expr.axes))


@handles("tt.store")
def _store(context: Context, op: Operation) -> None:
    writer, buffers = context.writer, context.buffers
    shape, element = op.operands[1].type.shape, op.operands[1].type.element
    pointer, value, mask = [*(context.exprs[operand] for operand in op.operands), TRUE][:3]
    value = elements.before_rounding(value, element)
    name, size = elements.storage(element), elements.size(element)
    rows = contiguous_rows(pointer, mask, shape, element)
    with buffers.temporary():
        if rows and shape[rows.axis] >= writer.lanes:
            value = buffers.contiguous_along(Tile(value, shape), rows.axis)
            with writer.nest(shape, [axis for axis in long_axes(shape) if axis != rows.axis]):
                address, start, stop = map(writer.scalar, (rows.address, rows.span.start, rows.span.stop))
                with writer.loop(rows.axis, stop, start=f"{start} & -LANES", vector=True) as i:
                    stored = writer.value(value)
                    writer.line(f"vstore_some_{name}({address} + {i} * {size}, {stored}, {start} - {i}, {stop} - {i});")
            return
        if is_costly(value):
            value = buffers.materialize(Tile(value, shape))
        with writer.nest(shape, ending_with(long_axes(shape), rows.axis if rows else None)):
            wanted, address, stored = map(writer.scalar, (mask, pointer, value))
            writer.line(f"if ({wanted}) store_{name}({address}, {stored});")
