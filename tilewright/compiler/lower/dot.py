"""tt.dot: describe each operand as a table of lines, and call the library in dot.c."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.compiler import elements
from tilewright.compiler.affine import contiguous_rows, step
from tilewright.compiler.buffers import CACHE_LINE, ending_with, flat_offset, long_axes, preferred_order
from tilewright.compiler.expr import (
    REGISTER_BYTES,
    TRUE,
    Expr,
    Tile,
    at_start,
    binary,
    const,
    convert,
    node,
    read,
    substitute,
    variable,
)
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.borrowing import WRITES, hazards_in_launch, may_follow_a_store
from tilewright.compiler.lower.context import Context, MainLoop, handles

_FORMATS = {"f16": "FORMAT_F16", "bf16": "FORMAT_BF16"}
# As in the library.
_MOST_ROWS, _BAND, _DEEPEST = 8, 48, 320
_MOST_STEPS = 16
# The library uses as much of it as suits the cache.
LARGEST_SHELF = 2**20


class _Lines(NamedTuple):
    """An `operand` of support.h. `columns` are each line's start, first element and stop, along the axis `across`."""

    columns: list[Tile]
    across: int
    format: str
    along_k: bool

    def c_value(self, tables: list[str]) -> str:
        return f"{{{', '.join(tables)}, {self.format}, {int(self.along_k)}}}"


def start_program(context: Context) -> None:
    """The shelf of support.h comes first in the arena."""
    if any(op.name in ("tt.dot", "tt.dot_scaled") for op in context.module.walk()):
        context.buffers.reserve("char", CACHE_LINE + LARGEST_SHELF, 1)
        context.writer.line("((shelf *)arena)->next = 0;")


def start_loop(context: Context, loop: Operation, is_last: str) -> None:
    """Make tables for each dot that only adds to a tile in this loop. `is_last` is C that holds in its last turn."""
    body = loop.regions[0][0]
    if any(op.name in WRITES for op in loop.walk()):
        return
    for carried, yielded in zip(body.arguments[1:], body.terminator.operands, strict=True):
        dot = yielded.definition
        if dot is None or dot.name != "tt.dot" or dot.block is not body or len(yielded.type.shape) != 2:
            continue
        if dot.operands[2] is carried and carried.users == [dot] and yielded.users == [body.terminator]:
            # The library reads a vector past the end of a table.
            pitch = max(*yielded.type.shape, dot.operands[0].type.shape[1]) + context.writer.lanes
            columns = ("i64", "i32", "i32")
            tables = [[context.buffers.reserve(each, _MOST_STEPS * pitch, 8) for each in columns] for _ in "ab"]
            context.main_loops[dot] = MainLoop(tables, pitch, context.declare("i32").data, is_last)


@handles("tt.dot")
def _dot(context: Context, op: Operation) -> None:
    multiply(context, op, *context.tiles(op.operands[:2]))


def multiply(context: Context, op: Operation, a: Tile, b: Tile) -> None:
    """Define the result of `op`, whose third operand is what the product is added to."""
    writer, buffers, c = context.writer, context.buffers, context.tile(op.operands[2])
    *batch, m, n = c.shape
    k, register, row_axis, element = a.shape[-1], c.expr.type, len(batch), op.result.type.element
    lanes = writer.lanes * 4 // REGISTER_BYTES[register]
    if n >= lanes:
        total = context.take(op.operands[2], op, long_axes(c.shape))
    else:
        padded = (*batch, m, lanes)
        total = buffers.allocate(register, padded, long_axes(padded))
        total = total if n > 1 else at_start(total, row_axis + 1)
        buffers.fill(total, c)
    may_wait = total is c.expr and element == register and a.expr.op == b.expr.op == "global"
    loop = context.main_loops.get(op) if may_wait else None
    # A detour's buffer is filled anew in each step, so neither the steps nor the packed B can wait.
    loads = [_load_behind(value) for value, tile in zip(op.operands, (a, b), strict=False) if tile.expr.op == "global"]
    is_fleeting = " | ".join(context.detours[load].data for load in loads if load in context.detours)
    shelf = _shelf_for(context, loads[-1]) if b.expr.op == "global" else "0"
    if is_fleeting:
        shelf, loop = f"{is_fleeting} ? 0 : {shelf}", loop and replace(loop, is_last=f"{loop.is_last} || {is_fleeting}")
    with buffers.temporary():
        is_bfloat16 = op.name == "tt.dot" and all(operand.type.element == "bf16" for operand in op.operands[:2])
        is_paired = is_bfloat16 and register == "f32" and k > 1 and context.instruction_set.bfloat16 is not None
        readable = _in_bfloat16 if is_paired else _readable_by_lines
        a, b = (Tile(readable(context, tile, register), tile.shape) for tile in (a, b))
        library = "bf16" if is_paired else "widening" if _FORMATS.keys() & {a.expr.data, b.expr.data} else register
        scratch = buffers.reserve(
            register, _scratch_elements(m, n, k, lanes, loop is not None), REGISTER_BYTES[register]
        )
        stride, matrix = max(n, lanes), writer.fresh("n")
        with writer.block(f"for (i32 {matrix} = 0; {matrix} < {batch[0] if batch else 1}; {matrix}++)"):
            one_matrix = {0: variable(matrix, "i32")} if batch else {}
            operands = [
                _lines_of(Tile(substitute(tile.expr, one_matrix), tile.shape), k_axis)
                for tile, k_axis in ((a, row_axis + 1), (b, row_axis))
            ]
            fields = f".c = {total.data} + {matrix} * {m * stride}, {stride}, .m = {m}, {n}, {k}"
            call = f"dot_{library}(&(dot_call){{{fields}, .scratch = {scratch}, {shelf}"
            if context.is_foreign:
                call += ", .is_strict = 1" + ", .for_subnormals = dot_widening" * is_paired
            if loop is None:
                left, right = (lines.c_value(_in_new_tables(context, lines)) for lines in operands)
                writer.line(f"{call}, .a = {left}, {right}, .steps = 1}});")
            else:
                _add_step(context, loop, operands, call)
    context.define(op.result, elements.narrowed(total, element))


def _in_new_tables(context: Context, lines: _Lines) -> list[str]:
    tables = [context.buffers.allocate(column.expr.type, column.shape, [lines.across]) for column in lines.columns]
    for table, column in zip(tables, lines.columns, strict=True):
        context.buffers.fill(table, column)
    return [table.data for table in tables]


def _add_step(context: Context, loop: MainLoop, operands: list[_Lines], call: str) -> None:
    writer = context.writer
    for lines, tables in zip(operands, loop.tables, strict=True):
        for column, table in zip(lines.columns, tables, strict=True):
            register, own = column.expr.type, writer.fresh("b")
            writer.line(f"{register} *const {own} = {table} + {loop.pending} * {loop.pitch};")
            context.buffers.fill(read(own, register, flat_offset(column.shape, [lines.across])), column)
    left, right = map(_Lines.c_value, operands, loop.tables)
    with writer.block(f"if (++{loop.pending} == {_MOST_STEPS} || {loop.is_last})"):
        writer.line(f"{call}, .a = {left}, {right}, .steps = {loop.pending}, {loop.pitch}}});")
        writer.line(f"{loop.pending} = 0;")


def _scratch_elements(m: int, n: int, k: int, lanes: int, joins_steps: bool) -> int:
    depth, steps = (max(k, _DEEPEST), _MOST_STEPS) if joins_steps else (k, 1)
    slices = k * (max(m, lanes) + lanes + _MOST_ROWS) + lanes + max(lanes, _MOST_ROWS)
    rows = min(m, _BAND) * (depth + 2 * lanes * steps)
    return max(n, lanes) * depth + max(slices, rows)


def _load_behind(operand: Value) -> Operation:
    """Of an operand that is read where it lies."""
    op = operand.definition
    assert op is not None
    return op if op.name == "tt.load" else _load_behind(op.operands[0])


def _shelf_for(context: Context, load: Operation) -> str:
    """C for the shelf, if nothing can change the memory that B is loaded from."""
    if (written := hazards_in_launch(load, context.module)) is None:
        return "0"
    # A foreign store may reach B from another argument. If it does so in another program, the two race.
    if context.is_foreign and may_follow_a_store(load, context.module):
        return "0"
    context.hazards |= written
    return "launch->disjoint ? (shelf *)arena : 0"


def _line_axis(place: Expr, rank: int) -> int | None:
    return next((axis for axis in (rank - 1, rank - 2) if step(place.args[0], axis) == 1), None)


def _handiest_line_axis(tile: Tile) -> int:
    return preferred_order([len(tile.shape) - 2, len(tile.shape) - 1], tile.expr)[-1]


def _readable_by_lines(context: Context, tile: Tile, register: str) -> Expr:
    expr = convert(tile.expr, register)
    if expr.op == "global" or (expr.op == "read" and _line_axis(expr, len(tile.shape)) is not None):
        return expr
    place = context.buffers.allocate(
        register, tile.shape, ending_with(long_axes(tile.shape), _handiest_line_axis(tile))
    )
    context.buffers.fill(place, Tile(expr, tile.shape))
    return place


def _in_bfloat16(context: Context, tile: Tile, register: str) -> Expr:
    """The operand as a load of bfloat16. One that is computed is first stored so."""
    if tile.expr.op == "global":
        return tile.expr
    writer, shape, along = context.writer, tile.shape, _handiest_line_axis(tile)
    order = ending_with(range(len(shape)), along)
    values = context.buffers.contiguous_along(Tile(elements.before_rounding(tile.expr, "bf16"), shape), along)
    start = variable(f"(i64){context.buffers.reserve('u16', math.prod(shape), 2)}", "i64")
    address = binary("add", start, binary("mul", convert(flat_offset(shape, order), "i64"), 2))
    with writer.nest(shape, order, vector=True):
        store = "store_bf16" if writer.vector_axis() is None else "vstore_bf16"
        writer.line(f"{store}({writer.scalar(address)}, {writer.value(values)});")
    return node("global", register, address, TRUE, data="bf16")


def _lines_of(tile: Tile, k_axis: int) -> _Lines:
    """Of one matrix."""
    expr, shape, rank = tile.expr, tile.shape, len(tile.shape)
    if expr.op == "global":
        rows = contiguous_rows(expr.args[0], expr.args[1], shape, expr.data)
        assert rows is not None
        along, columns = rows.axis, [rows.address, rows.span.start, rows.span.stop]
    else:
        along = axis if (axis := _line_axis(expr, rank)) is not None else rank - 1
        offset = binary("mul", convert(at_start(expr.args[0], along), "i64"), REGISTER_BYTES[expr.type])
        columns = [binary("add", variable(f"(i64){expr.data}", "i64"), offset), const(0), const(shape[along])]
    tiles = [Tile(column, shape) for column in columns]
    return _Lines(tiles, 2 * rank - 3 - along, _FORMATS.get(expr.data, "FORMAT_REGISTER"), along == k_axis)
