"""tt.dot: describe each operand as a table of lines, and call the library in dot.c."""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.affine import step
from tilewright.compiler.buffers import ending_with, flat_offset, long_axes, preferred_order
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
    substitute,
    variable,
)
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.access import contiguous_rows
from tilewright.compiler.lower.context import Context, handles

_FORMATS = {"f16": "FORMAT_F16", "bf16": "FORMAT_BF16"}
_MOST_ROWS = 8
_BAND = 48


@handles("tt.dot")
def _dot(context: Context, op: Operation) -> None:
    writer, buffers = context.writer, context.buffers
    a, b, c = context.tiles(op.operands)
    *batch, m, n = c.shape
    k, register, row_axis = a.shape[-1], c.expr.type, len(batch)
    lanes = writer.lanes * 4 // REGISTER_BYTES[register]
    if n >= lanes:
        total = context.take(op.operands[2], op)
    else:
        padded = (*batch, m, lanes)
        total = buffers.allocate(register, padded, long_axes(padded))
        total = total if n > 1 else at_start(total, row_axis + 1)
        buffers.fill(total, c)
    with buffers.temporary():
        is_bfloat16 = all(operand.type.element == "bf16" for operand in op.operands[:2])
        is_paired = is_bfloat16 and register == "f32" and k > 1 and context.instruction_set.bfloat16 is not None
        readable = _in_bfloat16 if is_paired else _readable_by_lines
        a, b = (Tile(readable(context, tile, register), tile.shape) for tile in (a, b))
        library = "bf16" if is_paired else "widening" if _FORMATS.keys() & {a.expr.data, b.expr.data} else register
        panels = max(n, lanes) * k
        # For lines whose masks split a pair.
        panels += (m + n) * max(k // 2, lanes) if is_paired else 0
        slices = k * (max(m, lanes) + lanes + _MOST_ROWS) + lanes + max(lanes, _MOST_ROWS)
        copies = max(slices, min(m, _BAND) * (max(k, lanes) + lanes))
        scratch = buffers.reserve(register, panels + copies, REGISTER_BYTES[register])
        counter = writer.fresh("n")
        with writer.block(f"for (i32 {counter} = 0; {counter} < {batch[0] if batch else 1}; {counter}++)"):
            one_matrix = {0: variable(counter, "i32")} if batch else {}
            left, right = (
                _line_table(context, Tile(substitute(tile.expr, one_matrix), tile.shape), k_axis)
                for tile, k_axis in ((a, row_axis + 1), (b, row_axis))
            )
            stride = max(n, lanes)
            corner = f"{total.data} + {counter} * {m * stride}"
            writer.line(f"dot_{library}({corner}, {stride}, {left}, {right}, {m}, {n}, {k}, {scratch});")
    context.define(op.result, elements.narrowed(total, op.result.type.element))


def _line_axis(place: Expr, rank: int) -> int | None:
    return next((axis for axis in (rank - 1, rank - 2) if step(place.args[0], axis) == 1), None)


def _readable_by_lines(context: Context, tile: Tile, register: str) -> Expr:
    expr = convert(tile.expr, register)
    if expr.op == "global" or (expr.op == "read" and _line_axis(expr, len(tile.shape)) is not None):
        return expr
    rank = len(tile.shape)
    along = preferred_order([rank - 2, rank - 1], expr)[-1]
    place = context.buffers.allocate(register, tile.shape, ending_with(long_axes(tile.shape), along))
    context.buffers.fill(place, Tile(expr, tile.shape))
    return place


def _in_bfloat16(context: Context, tile: Tile, register: str) -> Expr:
    """The operand as a load of bfloat16. One that is computed is first stored so."""
    if tile.expr.op == "global":
        return tile.expr
    writer, shape, rank = context.writer, tile.shape, len(tile.shape)
    along = preferred_order([rank - 2, rank - 1], tile.expr)[-1]
    order = ending_with(range(rank), along)
    values = context.buffers.contiguous_along(Tile(elements.before_rounding(tile.expr, "bf16"), shape), along)
    start = variable(f"(i64){context.buffers.reserve('u16', math.prod(shape), 2)}", "i64")
    address = binary("add", start, binary("mul", convert(flat_offset(shape, order), "i64"), 2))
    with writer.nest(shape, order, vector=True):
        store = "store_bf16" if writer.vector_axis() is None else "vstore_bf16"
        writer.line(f"{store}({writer.scalar(address)}, {writer.value(values)});")
    return node("global", register, address, TRUE, data="bf16")


def _line_table(context: Context, tile: Tile, k_axis: int) -> str:
    """C for the `operand` that describes one matrix."""
    expr, shape, rank = tile.expr, tile.shape, len(tile.shape)
    if expr.op == "global":
        rows = contiguous_rows(expr.args[0], expr.args[1], shape, expr.data)
        assert rows is not None
        along, columns = rows.axis, [rows.address, rows.span.start, rows.span.stop]
    else:
        along = axis if (axis := _line_axis(expr, rank)) is not None else rank - 1
        offset = binary("mul", convert(at_start(expr.args[0], along), "i64"), REGISTER_BYTES[expr.type])
        columns = [binary("add", variable(f"(i64){expr.data}", "i64"), offset), const(0), const(shape[along])]
    across = 2 * rank - 3 - along
    tables = []
    for column in columns:
        table = context.buffers.allocate(column.type, shape, [across])
        context.buffers.fill(table, Tile(column, shape))
        tables.append(table.data)
    return f"(operand){{{', '.join(tables)}, {_FORMATS.get(expr.data, 'FORMAT_REGISTER')}, {int(along == k_axis)}}}"
