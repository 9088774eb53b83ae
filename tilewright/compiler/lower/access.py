"""Loads and stores. A contiguous row under a mask that is an interval becomes a loop of vector accesses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.compiler import elements
from tilewright.compiler.affine import Rows
from tilewright.compiler.buffers import CACHE_LINE, ending_with, long_axes
from tilewright.compiler.expr import (
    TRUE,
    Expr,
    Tile,
    at_start,
    binary,
    borrowed,
    const,
    index,
    node,
    select,
    streamed,
    subexpressions,
    variable,
)
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.borrowing import WRITES, hazards, while_needed
from tilewright.compiler.lower.context import Context, Loan, handles
from tilewright.compiler.lower.irregular import (
    Access,
    detour_for,
    empty_detour,
    fill_detour,
    gathered,
    guess_rows,
    laid_along,
    likeliest_axis,
    scatter,
)
from tilewright.compiler.lower.loans import end_loans, span_of
from tilewright.compiler.lower.obstacles import note_access
from tilewright.compiler.lower.policy import is_costly
from tilewright.compiler.lower.streams import distance_ahead, distance_for_registers
from tilewright.compiler.lower.waiting import FORGET_MEMORY

_LONG_EXPRESSION = 10
_SHORT_ROW = 256
# Before AVX-512, a masked store takes longer than a few plain ones.
_LANES_WITH_MASKED_STORES = 16
_PREFETCHED_BYTES = 256
DOT_READS_IN_PLACE = ("f16", "bf16", "f32", "f64")


@handles("tt.load")
def _load(context: Context, op: Operation) -> None:
    shape, element = op.result.type.shape, op.result.type.element
    register = elements.register(element)
    given = [context.exprs[operand] for operand in op.operands]
    pointer, mask, other = given + [TRUE, const(0, register)][len(given) - 1 :]
    if op.is_volatile:
        context.writer.line(FORGET_MEMORY)
    access = Access(pointer, mask, shape, element)
    if context.is_foreign:
        note_access(context, op, access, guess := guess_rows(access, context.writer.lanes))
        if guess and guess.conditions:
            detour = detour_for(context, access, guess, pointer.axes | mask.axes | other.axes)
            fill_detour(context, access, other, guess, detour)
            access, context.detours[op] = detour.access, detour.is_taken
    pointer, mask, rows = access.pointer, access.mask, access.rows()
    fills_with_zero = other.op == "const" and other.data == 0
    if rows and rows.axis >= len(shape) - 2 and fills_with_zero and element in DOT_READS_IN_PLACE:
        if _only_dots_read(op.result, op):
            context.exprs[op.result] = node("global", register, pointer, mask, data=element)
            return
    axes = sorted(pointer.axes | mask.axes | other.axes)
    if not axes:
        place = context.declare(register, gathered(context, access, other).data)
    elif rows and axes == [rows.axis] and context.buffers.fits_registers(shape[rows.axis]):
        place = context.buffers.allocate(register, shape, axes)
        _load_registers(context, op, Tile(place, shape), rows, other)
    elif rows and shape[rows.axis] >= context.writer.lanes and (written := hazards(op, context.module)) is not None:
        context.hazards |= written
        place = _borrow_rows(context, op, access, rows, other, "launch->disjoint" if written else "1")
    elif rows and (shape[rows.axis] >= context.writer.lanes or rows.axis not in other.axes):
        place = context.buffers.allocate(register, shape, ending_with(axes, rows.axis))
        _load_rows(context, Tile(place, shape), rows, other, element)
    else:
        place = _load_elements(context, access, other)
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
            if user.operands[2] is value or any(inner.name in WRITES for op in between for inner in op.walk()):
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
    bounds = _row_bounds(context, rows, to.shape)
    with writer.nest(to.shape, sorted(to.expr.axes - along)):
        address, start, stop = map(writer.scalar, bounds)
        whole = f"{start} == 0 && {stop} == {extent}" if extent >= lanes else "0"
        with writer.block(f"if ({whole})"), writer.loop(rows.axis, extent, vector=True) as i:
            writer.write(to.expr, variable(f"vload_{name}({address} + {i} * {size})", to.expr.type, along))
        with writer.block("else"), writer.loop(rows.axis, extent, vector=True) as i:
            writer.write(
                to.expr,
                _masked_vector(f"{address} + {i} * {size}", f"{start} - {i}, {stop} - {i}", other, element, along),
            )


@contextmanager
def _each_register(context: Context, access: Operation, rows: Rows, tile: Tile, size: int) -> Iterator[tuple[str, str]]:
    """C for the address of each vector, and for its first lane and its stop.

    The part of the mask that holds for the whole row is a branch. The rest is often the same for many accesses.
    """
    writer = context.writer
    start, stop = map(writer.scalar, (rows.span.start_if_any, rows.span.stop_if_any))
    with writer.block(f"if (LIKELY({writer.scalar(rows.span.any)}))"):
        address, ahead = writer.scalar(rows.address), distance_for_registers(access)
        with writer.loop(rows.axis, tile.shape[rows.axis], vector=True) as i:
            yield streamed(f"{address} + {i} * {size}", ahead), f"{start} - {i}, {stop} - {i}"


def _load_registers(context: Context, load: Operation, to: Tile, rows: Rows, other: Expr) -> None:
    writer, element = context.writer, load.result.type.element
    with _each_register(context, load, rows, to, elements.size(element)) as (address, lanes):
        writer.write(to.expr, _masked_vector(address, lanes, other, element, to.expr.axes, "vload_masked"))
    with writer.block("else"), writer.loop(rows.axis, to.shape[rows.axis], vector=True):
        writer.write(to.expr, other)


def _masked_vector(
    address: str, lanes: str, other: Expr, element: str, along: frozenset[int], load: str = "vload_some"
) -> Expr:
    loaded = variable(f"{load}_{elements.storage(element)}({address}, {lanes})", other.type, along)
    if other is const(0, other.type):
        return loaded
    return select(variable(f"lanes_between({lanes})", "i32", along), loaded, other)


def _row_bounds(context: Context, rows: Rows, shape: tuple[int, ...]) -> list[Expr]:
    """Each row's address, start and stop. Those that take long are computed ahead, a vector of rows at a time."""
    return [
        context.buffers.materialize(Tile(bound, shape))
        if sum(bool(part.axes) for part in subexpressions(bound)) > _LONG_EXPRESSION
        else bound
        for bound in (rows.address, rows.span.start, rows.span.stop)
    ]


def _borrow_rows(context: Context, load: Operation, access: Access, rows: Rows, other: Expr, condition: str) -> Expr:
    """Note where each row lies. One that is partly masked is copied, unless all end alike and loads can take a mask."""
    shape, element, axes = access.shape, access.element, sorted(access.pointer.axes | access.mask.axes | other.axes)
    writer, extent, along = context.writer, shape[rows.axis], frozenset({rows.axis})
    name, size, outer = elements.storage(element), elements.size(element), [axis for axis in axes if axis != rows.axis]
    copies = context.buffers.reserve("char", math.prod(shape[axis] for axis in axes), size)
    table, bounds = context.buffers.allocate("i64", shape, outer), _row_bounds(context, rows, shape)
    ahead = distance_ahead(context, load, bounds[0], rows.axis)
    # A mask costs a little at each reading, and a lone row is seldom the one that ends short.
    # But a foreign kernel rounds whole rows up to a power of two, and then every program's is short.
    pays = context.policy.is_read_once(load.result) if outer else context.is_foreign and _is_masked_alike(load)
    is_masked = pays and _has_one_length(rows) and size in context.instruction_set.masked_sizes
    length = context.declare("i32", writer.scalar(rows.span.stop_if_any)) if is_masked else const(extent)
    blank = _blank_row(context, load, rows, other) if rows.span.any.axes and not other.axes else None
    with writer.nest(shape, outer):
        address, start, stop = map(writer.scalar, bounds)
        row = f"{table.data}[{writer.scalar(table.args[0])}]"
        writer.line(f"{row} = {address};")
        # The hardware follows a long row by itself, but cannot guess where the next short one starts.
        for offset in range(0, min(extent * size, _PREFETCHED_BYTES) if outer and not ahead else 0, CACHE_LINE):
            writer.line(f"__builtin_prefetch((char *){address} + {offset});")
        is_in_place = f"{condition} && {start} == 0 && {stop} == {writer.scalar(length)}"
        if blank:
            writer.line(f"if (!{stop}) {row} = (i64){blank};")
        with writer.block(f"{'else ' if blank else ''}if (!({is_in_place}))"):
            copy = context.declare("i64", f"(i64){copies} + {writer.scalar(table.args[0])} * {extent * size}").data
            writer.line(f"{row} = {copy};")
            with writer.loop(rows.axis, extent, vector=True) as i:
                loaded = _masked_vector(
                    f"{address} + {i} * {size}", f"{start} - {i}, {stop} - {i}", other, element, along
                )
                writer.line(f"vstore_{name}({copy} + {i} * {size}, {writer.value(loaded)});")
    first = table if outer else context.declare("i64", writer.scalar(table))
    if context.is_foreign and (stores := [op for op in while_needed(load) or () if op.name == "tt.store"]):
        only_row, readable = None if outer else first.data, f"{writer.scalar(length)} * {size}"
        loan = Loan(Tile(table, shape), only_row, span_of(context, access), copies, extent * size, readable)
        for store in stores:
            context.loans.setdefault(store, []).append(loan)
    if not is_masked:
        return borrowed(name, size, other.type, first, rows.axis, ahead)
    loaded = borrowed(name, size, other.type, first, rows.axis, ahead, length)
    return loaded if other is const(0, other.type) else select(binary("lt", index(rows.axis), length), loaded, other)


def _blank_row(context: Context, load: Operation, rows: Rows, other: Expr) -> str:
    """What all the wholly masked rows read."""
    writer, tile = context.writer, load.result.type
    extent, size = tile.shape[rows.axis], elements.size(tile.element)
    blank = context.buffers.reserve("char", extent, size)
    with writer.nest(tile.shape, [rows.axis], vector=True):
        address = f"(i64){blank} + {writer.scalar(index(rows.axis))} * {size}"
        writer.line(f"vstore_{elements.storage(tile.element)}({address}, {writer.value(other)});")
    return blank


def _is_masked_alike(load: Operation) -> bool:
    """In all programs."""
    values = load.operands[1:2]
    for value in values:
        if (op := value.definition) is not None:
            if op.name == "tt.get_program_id":
                return False
            values += [operand for operand in op.operands if operand not in values]
    return True


def _has_one_length(rows: Rows) -> bool:
    start, stop = rows.span.start_if_any, rows.span.stop_if_any
    return start is const(0) and stop.op != "const" and not stop.axes


def _load_elements(context: Context, access: Access, other: Expr) -> Expr:
    buffers, axes = context.buffers, access.pointer.axes | access.mask.axes | other.axes
    along = likeliest_axis(context, access) if context.is_foreign else None
    order = ending_with([axis for axis in buffers.layout(access.shape) if axis in axes], along)
    place = buffers.allocate(other.type, access.shape, order)
    with buffers.temporary():
        access = laid_along(context, access, along)
        with context.writer.nest(access.shape, ending_with(sorted(axes), along), vector=along is not None):
            context.writer.write(place, gathered(context, access, other))
    return place


@handles("tt.store")
def _store(context: Context, op: Operation) -> None:
    shape, element = op.operands[1].type.shape, op.operands[1].type.element
    pointer, value, mask = [*(context.exprs[operand] for operand in op.operands), TRUE][:3]
    access, value, guess = Access(pointer, mask, shape, element), elements.before_rounding(value, element), None
    if context.is_foreign:
        note_access(context, op, access, guess := guess_rows(access, context.writer.lanes))
    if not (guess and guess.conditions):
        end_loans(context, op, access)
        _store_at(context, op, access, value)
        return
    with context.buffers.temporary():
        detour = detour_for(context, access, guess, long_axes(shape))
        end_loans(context, op, detour.access, detour.is_taken.data)
        _store_at(context, op, detour.access, value)
        empty_detour(context, access, guess, detour)


def _store_at(context: Context, op: Operation, access: Access, value: Expr) -> None:
    writer, buffers, shape, rows = context.writer, context.buffers, access.shape, access.rows()
    name, size = elements.storage(access.element), elements.size(access.element)
    with buffers.temporary():
        if rows and long_axes(shape) == [rows.axis] and buffers.fits_registers(shape[rows.axis]):
            with _each_register(context, op, rows, Tile(value, shape), size) as (address, lanes):
                writer.line(f"vstore_masked_{name}({address}, {writer.value(value)}, {lanes});")
            return
        if rows and shape[rows.axis] >= writer.lanes:
            value = buffers.contiguous_along(Tile(value, shape), rows.axis)
            bounds, outer = _row_bounds(context, rows, shape), [axis for axis in long_axes(shape) if axis != rows.axis]
            ahead = distance_ahead(context, op, bounds[0], rows.axis)
            with writer.nest(shape, outer):
                address, start, stop = map(writer.scalar, bounds)
                # A loop of known length pays for its own copy of the code only if it is short and simple.
                if is_short := shape[rows.axis] <= _SHORT_ROW and not is_costly(value):
                    with writer.block(f"if ({start} == 0 && {stop} == {shape[rows.axis]})"):
                        with writer.loop(rows.axis, shape[rows.axis], vector=True) as i:
                            place = streamed(f"{address} + {i} * {size}", ahead)
                            writer.line(f"vstore_{name}({place}, {writer.value(value)});")
                with (
                    writer.block("else" if is_short else ""),
                    writer.loop(rows.axis, stop, start=f"{start} & -LANES", vector=True) as i,
                ):
                    place, stored = streamed(f"{address} + {i} * {size}", ahead), writer.value(value)
                    writer.line(f"vstore_some_{name}({place}, {stored}, {start} - {i}, {stop} - {i});")
            return
        if rows and rows.axis in value.axes and writer.lanes == _LANES_WITH_MASKED_STORES and size <= 4:
            _store_short_rows(context, rows, Tile(value, shape), name, size)
            return
        if context.is_foreign and not rows and (along := likeliest_axis(context, access)) is not None:
            access, value = laid_along(context, access, along), buffers.contiguous_along(Tile(value, shape), along)
            with writer.nest(shape, ending_with(long_axes(shape), along), vector=True):
                scatter(context, access, writer.value(value))
            return
        if is_costly(value):
            value = buffers.materialize(Tile(value, shape))
        with writer.nest(shape, ending_with(long_axes(shape), rows.axis if rows else None)):
            scatter(context, access, writer.scalar(value))


def _store_short_rows(context: Context, rows: Rows, tile: Tile, storage: str, size: int) -> None:
    """Each from a vector that reaches into the next rows of a buffer."""
    writer, place = context.writer, context.buffers.in_rows_along(tile, rows.axis)
    bounds = _row_bounds(context, rows, tile.shape)
    with writer.nest(tile.shape, [axis for axis in long_axes(tile.shape) if axis != rows.axis]):
        address, start, stop = map(writer.scalar, bounds)
        row = f"vget_{place.type}(&{place.data}[{writer.scalar(at_start(place.args[0], rows.axis))}])"
        writer.line(f"vstore_masked_{storage}({address}, {row}, {start}, {stop});")
